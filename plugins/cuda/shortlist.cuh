// Every block that ranks reads a whole list, which is too slow for one of many scores an anchor.
// This kernel reads it once, and keeps about as many keys as are to be ranked. The grid is blocks
// by images.
#pragma once

#include "cuda/chain.cuh"
#include "cuda/ranking.cuh"
#include "cuda/select.cuh"

namespace boxforge {

struct ShortlistCall {
  NmsScratch scratch;
  Ranking ranking;
};

// Shorter lists are ranked as they are.
BF_INLINE bool needs_shortlist(int keys, int depth) { return keys / 4 > greater(depth, 8192); }

// Twice the depth and more, since a sample is only roughly right.
BF_INLINE int shortlist_size(int capacity) { return 2 * capacity + 4 * kRoundSize; }

// The best keys of an image: at least one, and all that are as good as the worst of them.
__device__ __forceinline__ KeyList keys_to_rank(const NmsScratch& scratch, const Ranking& ranking) {
  const int image = int(blockIdx.y), found = scratch.counts[image];
  if (needs_shortlist(found, ranking.depth)) {
    const int size = shortlist_size(ranking.capacity), count = ranking.tallies[image].shortlisted;
    if (count <= size) return {ranking.shortlists + image * size, count};
  }
  return {scratch.keys_of(image), found};
}

struct ShortlistStorage {
  Key samples[kRoundSize];
};

__global__ void __launch_bounds__(kBlockThreads)
    shortlist_keys(const __grid_constant__ ShortlistCall call) {
  let_next_kernel_start();
  const int image = int(blockIdx.y), size = shortlist_size(call.ranking.capacity);
  wait_for_previous_kernel();
  const KeyList list = {call.scratch.keys_of(image), call.scratch.counts[image]};
  if (!needs_shortlist(list.count, call.ranking.depth)) return;
  Key* samples = block_shared<ShortlistStorage>().samples;
  const Key floor = samples[sample_to_depth(list, call.ranking.depth, samples) - 1];

  const int share = divide_up(list.count, gridDim.x),
            first = lesser(int(blockIdx.x) * share, list.count);
  KeyList{list.keys + first, lesser(share, list.count - first)}.scan(1, [&](Key key) {
    if (key < floor) return;
    const int slot = atomicAdd(&call.ranking.tallies[image].shortlisted, 1);
    if (slot < size) call.ranking.shortlists[image * size + slot] = key;
  });
}

}  // namespace boxforge
