// Steps of a whole block of 1,024 threads. Every thread must call them.
#pragma once

#include "cuda/warp.cuh"

namespace boxforge {

constexpr int kBlockWarps = kWarp, kBlockThreads = kBlockWarps * kWarp;

struct Sums {
  // Over the threads before this one, and over all.
  int before, total;
};

// From the sums within each warp.
__device__ __forceinline__ Sums block_sums(Sums in_warp, int (&warp_totals)[kBlockWarps]) {
  if (lane_index() == 0) warp_totals[warp_index()] = in_warp.total;
  __syncthreads();
  const int own = warp_totals[lane_index()];
  __syncthreads();
  return {warp_sum(lane_index() < warp_index() ? own : 0) + in_warp.before, warp_sum(own)};
}

__device__ __forceinline__ Sums block_sums(int value, int (&warp_totals)[kBlockWarps]) {
  const int through = warp_inclusive_sum(value);
  return block_sums({through - value, __shfl_sync(kAllLanes, through, kWarp - 1)}, warp_totals);
}

__device__ __forceinline__ Sums block_counts(bool vote, int (&warp_totals)[kBlockWarps]) {
  const unsigned votes = __ballot_sync(kAllLanes, vote);
  return block_sums({count_below(votes, lane_index()), __popc(votes)}, warp_totals);
}

}  // namespace boxforge
