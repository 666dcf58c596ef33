// The last kernel: one block for each image decides which candidates survive, best first, until it
// has max_det. It starts with those that the wide kernels ranked, if they ran. Any others it
// orders, decodes and compares itself.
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
  // How many candidates there are, how many have their rivals listed, and the key that was taken
  // last. A contest leaves no registers for them.
  int found, compared;
  Key ceiling;
  union {
    struct {
      AllFates fates;
      // The ranks before this have been enlisted.
      int enlisted_to;
      // The ranks of survivors that are still to be listed.
      uint16_t waiting[2 * kBlockThreads];
    } ranked;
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

// How many more candidates may be needed.
__device__ __forceinline__ int still_wanted(const NmsCall& call, int found, Progress done) {
  return done.listed < call.rules.max_det ? lesser(found, call.rules.max_candidates) - done.seen
                                          : 0;
}

// The lists of rivals need no suppressors, so ranked candidates are enlisted only when a contest
// is due.
template <class Measure>
__device__ __forceinline__ void enlist_ranked(const NmsCall& call,
                                              const ImageRanking<Measure>& ranking, int end,
                                              SuppressStorage<Measure>& shared) {
  const bool fast = call.rules.suppression == Suppression::kFast;
  for (int first = shared.ranked.enlisted_to; first < end; first += kBlockThreads) {
    const int rank = first + int(threadIdx.x);
    const bool suppresses =
        rank < end && (fast || fates_of(shared.ranked.fates, rank).kept >> lane_index() & 1);
    enlist(call.scratch, suppresses, &ranking.contender(lesser(rank, end - 1)), shared.contest);
  }
}

// Decides what the lists of rivals left in doubt among the 1,024 ranks from `first` on.
template <class Measure>
__device__ __forceinline__ void contest_doubts(const NmsCall& call,
                                               const ImageRanking<Measure>& ranking, int first,
                                               SuppressStorage<Measure>& shared) {
  const int rank = first + int(threadIdx.x);
  Fates& fates = fates_of(shared.ranked.fates, rank);
  const bool is_in_doubt = (fates.possible & ~fates.kept) >> lane_index() & 1;
  const Sums doubts = block_counts(is_in_doubt, shared.listing.warp_totals);
  int place = is_in_doubt ? doubts.before : -1;
  for (int left = doubts.total; left > 0; left -= kChunkSize, place -= kChunkSize) {
    const bool takes_part = unsigned(place) < kChunkSize;
    if (takes_part) shared.contest.enter(place, load_whole(ranking.contender(rank)));
    __syncthreads();
    contest(call, lesser(left, kChunkSize), shared.contest);
    const bool survives = takes_part && shared.contest.has_survived(place);
    enlist(call.scratch, survives, &ranking.contender(survives ? rank : 0), shared.contest);
    const unsigned winners = __ballot_sync(kAllLanes, survives);
    if (lane_index() == 0) fates.possible = fates.kept |= winners;
  }
  __syncthreads();
}

template <class Measure>
__device__ __forceinline__ Rivals rivals_at(const NmsCall& call,
                                            const ImageRanking<Measure>& ranking, int rank,
                                            int end) {
  if (rank >= end) return {0, {kIsDropped}};
  if (call.rules.suppression != Suppression::kNone) return load_whole(ranking.rivals(rank));
  return {0, {ranking.contender(rank).group == kNoGroup ? kIsDropped : 0}};
}

// What each of a warp's candidates is before any rival's fate is known.
__device__ __forceinline__ Fates first_fates(const Rivals& rivals, Suppression suppression) {
  const unsigned count = half_at(rivals.halves, 0);
  const unsigned unrivalled = __ballot_sync(kAllLanes, (count | rivals.near) == 0);
  const unsigned present = __ballot_sync(kAllLanes, count != kIsDropped);
  return {unrivalled, suppression == Suppression::kGreedy ? present : unrivalled};
}

// Takes the ranked candidates, one for each thread at a time. Most of them fall, so the survivors
// wait until they are enough to keep the threads busy.
template <class Measure>
__device__ __forceinline__ Progress suppress_ranked(const NmsCall& call,
                                                    const ImageRanking<Measure>& ranking,
                                                    SuppressStorage<Measure>& shared) {
  const int thread = int(threadIdx.x), max_det = call.rules.max_det;
  const int& end = shared.compared;
  int listed = 0, waiting = 0;
  Rivals next = rivals_at(call, ranking, thread, end);
  for (int first = 0; first < end && listed < max_det; first += kBlockThreads) {
    const Rivals rivals = next;
    next = rivals_at(call, ranking, first + kBlockThreads + thread, end);
    const int through = lesser(first + kBlockThreads, end), rank = first + thread;
    const MoreRivals* more = ranking.more_rivals(lesser(rank, end));
    const Fates own = first_fates(rivals, call.rules.suppression);
    if (follow_rivals(rivals, more, rank, own, shared.ranked.fates)) {
      enlist_ranked(call, ranking, through, shared);
      contest_doubts(call, ranking, first, shared);
      if (thread == 0) shared.ranked.enlisted_to = first + kBlockThreads;
      // Again, so that it takes no registers during the contest.
      next = rivals_at(call, ranking, rank + kBlockThreads, end);
    }
    const unsigned kept = fates_of(shared.ranked.fates, rank).kept;
    const int in_warp = __popc(fates_of(shared.ranked.fates, first + lane_index() * kWarp).kept);
    const int place = waiting + warp_sum(lane_index() < warp_index() ? in_warp : 0) +
                      count_below(kept, lane_index());
    if (kept >> lane_index() & 1) shared.ranked.waiting[place] = uint16_t(rank);
    waiting += warp_sum(in_warp);
    if (waiting < lesser(kBlockThreads, max_det - listed) && through < end) continue;

    __syncthreads();
    for (int done = 0; done < waiting; done += kBlockThreads) {
      const int count = lesser(waiting - done, kBlockThreads);
      Candidate survivor = {};
      if (thread < count) {
        survivor = load_whole(ranking.candidate(shared.ranked.waiting[done + thread]));
      }
      listed = list_first(call, count, survivor, listed, shared.listing);
    }
    waiting = 0;
  }
  if (still_wanted(call, shared.found, {end, listed}) > 0) {
    if (thread == 0) shared.ceiling = ranking.candidate(end - 1).key;
    if (call.rules.suppression != Suppression::kNone) {
      enlist_ranked(call, ranking, end, shared);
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
  const int candidate = own_candidate(), place = int(threadIdx.x % kChunkSize);
  if (Decoded<Measure> decoded = {};
      decode(call, int(blockIdx.x), candidate < count ? keys[candidate] : 0, decoded)) {
    decoded.contender.rank = done.seen + candidate;
    store_whole(candidates[candidate], decoded.candidate);
    shared.contest.enter(candidate, decoded.contender);
  }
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
  const int image = int(blockIdx.x);
  wait_for_previous_kernel();
  open_listing(call);
  if (threadIdx.x == 0) {
    shared.found = call.scratch.counts[image];
    shared.compared = call.ranking.depth > 0 ? call.ranking.tallies[image].compared : 0;
    shared.ceiling = kAboveAllKeys;
    shared.contest.enlisted = 0;
    shared.ranked.fates[0] = {};
    shared.ranked.enlisted_to = 0;
  }
  __syncthreads();

  Progress done = {};
  if (shared.compared > 0) {
    done = suppress_ranked(call, ImageRanking<Measure>(call.ranking, image), shared);
  }
  while (const int left = still_wanted(call, shared.found, done)) {
    SelectStorage& select = shared.unranked.select;
    const KeyList list = {call.scratch.keys_of(image), shared.found};
    const int round =
        lesser(left, select_next_round(list, list.count - done.seen, shared.ceiling, select));
    if (threadIdx.x == 0) shared.ceiling = select.keys[round - 1];
    for (int first = 0; first < round && done.listed < call.rules.max_det; first += kChunkSize) {
      done = suppress_chunk(call, select.keys + first, lesser(kChunkSize, round - first), done,
                            shared);
    }
  }
  close_listing(call, done.listed, shared.found);
}

}  // namespace boxforge
