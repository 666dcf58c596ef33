// On the wide path, many blocks put an image's best candidates in order, and
// decode them. No block waits for another. The grid is blocks by images.
#pragma once

#include "cuda/chain.cuh"
#include "cuda/ranking.cuh"
#include "cuda/shortlist.cuh"

namespace boxforge {

// Counting is quicker than sorting up to this many keys, and this many comparisons in a block.
constexpr int kMostCounted = 4 * kBlockThreads, kMostComparisons = 400'000;
// A thread that counts takes at least this many pairs of keys.
constexpr int kLeastPairs = 24;
// A range of keys should hold this many. Few would not pay for their scan of the list, and the
// upper bound leaves room for a sample's error within a round.
constexpr int kSmallestRange = 32, kLargestRange = 448;

struct alignas(16) KeyPair {
  Key first, second;
};

union RankStorage {
  struct {
    KeyPair pairs[kMostCounted / 2];
    int ranks[kChunkSize];
  } counting;
  struct {
    SelectStorage select;
    Key samples[kRoundSize];
  } sorting;
};

template <class Measure>
__device__ __forceinline__ void publish(const Ranking& all, Decoded<Measure>& decoded, int rank) {
  const ImageRanking<Measure> ranking(all, blockIdx.y);
  decoded.contender.rank = rank;
  store_whole(ranking.candidate(rank), decoded.candidate);
  store_whole(ranking.contender(rank), decoded.contender);
  ranking.spans()[unsigned(rank) / kSpanSize].set(rank, outline_of(decoded.contender));
}

// For one block of the image.
template <class Measure>
__device__ __forceinline__ void close_ranking(const Ranking& all, int ranked) {
  const ImageRanking<Measure> ranking(all, blockIdx.y);
  const int rank = ranked + kBlockThreads - 1 - int(threadIdx.x);
  if (rank == ranked) ranking.tally().ranked = ranking.tally().compared = ranked;
  if (rank < divide_up(ranked, kSpanSize) * kSpanSize)
    ranking.spans()[ranked / kSpanSize].set(rank, {});
}

// A block takes a share of the list. A rank is the number of greater keys.
template <class Measure, class Boxes>
__device__ __forceinline__ void rank_by_counting(const BoxesCall<Boxes>& call, KeyList list,
                                                 int share, int depth, RankStorage& storage) {
  auto& shared = storage.counting;
  const int thread = int(threadIdx.x), first = int(blockIdx.x) * share;
  const int owned = lesser(share, list.count - first);
  if (blockIdx.x == gridDim.x - 1) close_ranking<Measure>(call.ranking, depth);
  if (owned <= 0) return;

  const int candidate = own_candidate();
  const Key own_key = candidate < owned ? list.keys[first + candidate] : 0;
  Key* keys = &shared.pairs[0].first;
  constexpr int kLoads = kMostCounted / kBlockThreads;
  Key loaded[kLoads];
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const int index = load * kBlockThreads + thread;
    loaded[load] = index < list.count ? list.keys[index] : 0;
  }
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    if (load * kBlockThreads <= list.count) keys[load * kBlockThreads + thread] = loaded[load];
  }
  if (thread < owned) shared.ranks[thread] = 0;
  __syncthreads();

  // The first warps decode while the last ones count, if the share is small.
  Decoded<Measure> decoded = {};
  const bool has_result = decode(call, int(blockIdx.y), own_key, decoded);
  const unsigned counter = kBlockThreads - 1 - thread, pairs = divide_up(list.count, 2);
  if (const unsigned most_parts = divide_up(pairs, kLeastPairs); counter < most_parts * owned) {
    // Threads of one candidate split the list. A warp's lanes read the same few pairs.
    const unsigned parts = lesser(int(most_parts), kBlockThreads / owned), part = counter / owned;
    const Key key = keys[first + counter % owned];
    int greater_keys = 0;
#pragma unroll 4
    for (unsigned index = part < parts ? part : pairs; index < pairs; index += parts) {
      const KeyPair pair = shared.pairs[index];
      if (pair.first > key) ++greater_keys;
      if (pair.second > key) ++greater_keys;
    }
    atomicAdd(&shared.ranks[counter % owned], greater_keys);
  }
  __syncthreads();
  if (has_result && shared.ranks[candidate] < depth) {
    publish(call.ranking, decoded, shared.ranks[candidate]);
  }
}

// A sample sort. Every block draws the same sample, takes the keys between two of its members, and
// counts those above. The ranges end near `depth`, and the last kernel goes on from wherever that
// is.
template <class Measure, class Boxes>
__device__ __forceinline__ void rank_by_ranges(const BoxesCall<Boxes>& call, KeyList list,
                                               int depth, RankStorage& storage) {
  auto& shared = storage.sorting;
  const int blocks = int(gridDim.x);
  const int samples = sample_to_depth(list, depth, shared.samples);
  const int turns = divide_up(depth, kLargestRange * blocks);
  const int ranges = lesser(lesser(samples, divide_up(depth, kSmallestRange)), turns * blocks);
  for (int range = int(blockIdx.x); range < ranges; range += blocks) {
    const Key floor = shared.samples[(range + 1) * samples / ranges - 1];
    Key ceiling = range == 0 ? kAboveAllKeys : shared.samples[range * samples / ranges - 1];
    int ranked = list.count;
    while (ceiling != floor) {
      int above;
      const int count = select_round(list, floor, ceiling, above, shared.select);
      above = block_sums(above, shared.select.warp_totals).total;
      ranked = above + count;
      for (int chunk = 0; chunk < lesser(count, depth - above); chunk += kChunkSize) {
        const int own = chunk + own_candidate();
        const bool present = own < count && above + own < depth;
        Decoded<Measure> decoded = {};
        if (decode(call, int(blockIdx.y), present ? shared.select.keys[own] : 0, decoded)) {
          publish(call.ranking, decoded, above + own);
        }
      }
      const bool is_done = ranked >= lesser(depth, list.count);
      ceiling = is_done ? floor : shared.select.keys[count - 1];
    }
    if (range == ranges - 1) close_ranking<Measure>(call.ranking, lesser(ranked, depth));
  }
}

template <class Measure, class Boxes>
__global__ void __launch_bounds__(kBlockThreads)
    rank_candidates(const __grid_constant__ BoxesCall<Boxes> call) {
  let_next_kernel_start();
  RankStorage& shared = block_shared<RankStorage>();
  wait_for_previous_kernel();
  const KeyList list = keys_to_rank(call.scratch, call.ranking);
  const int depth = lesser(list.count, call.ranking.depth);
  const int share = greater(divide_up(list.count, int(gridDim.x)), kWarp / kLanesPerBox);
  if (list.count <= kMostCounted && share <= kChunkSize && share * list.count <= kMostComparisons) {
    rank_by_counting<Measure>(call, list, share, depth, shared);
  } else {
    rank_by_ranges<Measure>(call, list, depth, shared);
  }
}

}  // namespace boxforge
