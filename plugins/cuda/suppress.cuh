// The last kernel: one block for each image decides which candidates survive, best first, until it
// has max_det. It starts with those that the wide kernels ranked, if they ran. Any others it orders,
// decodes and compares itself.
#pragma once

#include "cuda/chain.cuh"
#include "cuda/contest.cuh"
#include "cuda/fates.cuh"
#include "cuda/listing.cuh"
#include "cuda/select.cuh"

namespace boxforge {

template <class Measure>
struct SuppressStorage {
  ContestStorage<Measure> contest;
  ListingStorage listing;
  union {
    Fates fates[kDeepestRanking / kWarp];
    struct {
      SelectStorage select;
      Candidate candidates[kChunkSize];
    } unranked;
  };
};

// Totals so far. `listed` may pass max_det.
struct Progress {
  int seen, listed;
};

// The lists of rivals need no suppressors, so ranked candidates are enlisted only when a contest
// is due. Returns the new `first`.
template <class Measure>
__device__ __forceinline__ int enlist_ranked(const NmsCall& call,
                                             const Contender<Measure>* contenders, int first,
                                             int end, SuppressStorage<Measure>& shared) {
  const bool fast = call.rules.suppression == Suppression::kFast;
  for (; first < end; first += kBlockThreads) {
    const int rank = first + int(threadIdx.x);
    const bool suppresses =
        rank < end && (fast || shared.fates[rank / kWarp].kept >> lane_index() & 1);
    enlist(call.scratch, suppresses, contenders + lesser(rank, end), shared.contest);
  }
  return first;
}

// Decides what the lists of rivals left in doubt. Returns whether this thread's candidate is kept.
template <class Measure>
__device__ __forceinline__ bool contest_doubts(const NmsCall& call, bool is_in_doubt,
                                               const Contender<Measure>* contender,
                                               SuppressStorage<Measure>& shared) {
  const Sums doubts = block_counts(is_in_doubt, shared.listing.warp_totals);
  bool is_kept = false;
  for (int first = 0; first < doubts.total; first += kChunkSize) {
    const int place = doubts.before - first;
    const bool takes_part = is_in_doubt && unsigned(place) < kChunkSize;
    if (takes_part) shared.contest.enter(place, *contender);
    __syncthreads();
    contest(call, lesser(kChunkSize, doubts.total - first), shared.contest);
    const bool survives = takes_part && shared.contest.has_survived(place);
    enlist(call.scratch, survives, contender, shared.contest);
    is_kept |= survives;
  }
  return is_kept;
}

// Takes the ranked candidates, one for each thread at a time.
template <class Measure>
__device__ __forceinline__ Progress suppress_ranked(const NmsCall& call,
                                                    const ImageRanking<Measure>& ranking,
                                                    int wanted, SuppressStorage<Measure>& shared) {
  const Suppression suppression = call.rules.suppression;
  const int end = ranking.tally.compared;
  int listed = 0, enlisted_to = 0;
  for (int first = 0; first < end && listed < call.rules.max_det; first += kBlockThreads) {
    const int rank = first + int(threadIdx.x);
    Candidate own = {};
    Rivals rivals = {};
    if (rank < end) own = ranking.candidates[rank];
    if (rank < end && suppression != Suppression::kNone) rivals = ranking.rivals[rank];
    const bool is_present = rank < end && is_finite(own.box);
    bool survives = is_present && rivals.count() == 0;
    if (suppression == Suppression::kGreedy) {
      Fates fates;
      const bool has_doubts = follow_rivals(rivals, is_present, rank, shared.fates, fates);
      survives = fates.kept >> lane_index() & 1;
      if (has_doubts) {
        const int through = lesser(first + kBlockThreads, end);
        enlisted_to = enlist_ranked(call, ranking.contenders, enlisted_to, through, shared);
        const bool is_in_doubt = !survives && fates.possible >> lane_index() & 1;
        survives |=
            contest_doubts(call, is_in_doubt, ranking.contenders + lesser(rank, end), shared);
        const unsigned kept = __ballot_sync(kAllLanes, survives);
        if (lane_index() == 0) shared.fates[rank / kWarp] = {kept, kept};
        // Again, so that it needs no registers during the contest.
        own = ranking.candidates[lesser(rank, end - 1)];
      }
    }
    listed = list_survivors(call, survives, own, listed, shared.listing);
  }
  if (listed < call.rules.max_det && end < wanted) {
    if (suppression != Suppression::kNone) {
      enlist_ranked(call, ranking.contenders, enlisted_to, end, shared);
    }
    __syncthreads();
  }
  return {end, listed};
}

// Takes the next `count` candidates, from their keys.
template <class Measure, class Boxes>
__device__ __forceinline__ Progress suppress_chunk(const BoxesCall<Boxes>& call, const Key* keys,
                                                   int count, Progress done,
                                                   SuppressStorage<Measure>& shared) {
  const Suppression suppression = call.rules.suppression;
  Candidate* candidates = shared.unranked.candidates;
  const int decoded = own_candidate(), place = int(threadIdx.x) % kChunkSize;
  decode<Measure>(call, int(blockIdx.x), decoded < count ? keys[decoded] : 0, done.seen + decoded,
                  [&](const Candidate& candidate, const Contender<Measure>& contender) {
                    candidates[decoded] = candidate;
                    shared.contest.enter(decoded, contender);
                  });
  __syncthreads();
  if (suppression != Suppression::kNone) contest(call, count, shared.contest);

  const Candidate own = candidates[lesser(place, count - 1)];
  const bool is_present = int(threadIdx.x) < count && is_finite(own.box);
  bool survives = is_present;
  if (suppression != Suppression::kNone) {
    survives = is_present && shared.contest.has_survived(place);
    enlist(call.scratch, suppression == Suppression::kFast ? is_present : survives,
           shared.contest.contenders + place, shared.contest);
  }
  return {done.seen + count, list_survivors(call, survives, own, done.listed, shared.listing)};
}

template <class Measure, class Boxes>
__global__ void __launch_bounds__(kBlockThreads)
    suppress_candidates(const __grid_constant__ BoxesCall<Boxes> call) {
  auto& shared = block_shared<SuppressStorage<Measure>>();
  const int image = int(blockIdx.x), max_det = call.rules.max_det;
  if (threadIdx.x == 0) shared.contest.enlisted = 0;
  wait_for_previous_kernel();
  const KeyList list = {call.scratch.keys_of(image), call.scratch.counts[image]};
  const int wanted = lesser(list.count, call.rules.max_candidates);
  open_listing(call);

  Progress done = {};
  Key ceiling = kAboveAllKeys;
  if (call.ranking.depth > 0) {
    const auto ranking = call.ranking.template of<Measure>(image);
    done = suppress_ranked(call, ranking, wanted, shared);
    if (done.seen < wanted && done.listed < max_det) ceiling = ranking.candidates[done.seen - 1].key;
  }
  while (done.seen < wanted && done.listed < max_det) {
    SelectStorage& select = shared.unranked.select;
    const int selected = select_next_round(list, list.count - done.seen, ceiling, select);
    const int round = lesser(selected, wanted - done.seen);
    ceiling = select.keys[round - 1];
    for (int first = 0; first < round && done.listed < max_det; first += kChunkSize) {
      done = suppress_chunk(call, select.keys + first, lesser(kChunkSize, round - first), done,
                            shared);
    }
  }
  close_listing(call, done.listed, list.count);
}

}  // namespace boxforge
