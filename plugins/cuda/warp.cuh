// Warp-wide steps. Every lane of the warp must call them.
#pragma once

#include "cuda/launch.cuh"

namespace boxforge {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_index() { return int(threadIdx.x % kWarp); }

// How many of the bits below `bit` are set.
__device__ __forceinline__ int count_below(unsigned bits, int bit) {
  return __popc(bits & ((1u << bit) - 1));
}

__device__ __forceinline__ int warp_inclusive_sum(int value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The sum over each group of `kGroup` neighbouring lanes, in all of them.
template <int kGroup, class Value>
__device__ __forceinline__ Value sum_of_lanes(Value value) {
#pragma unroll
  for (int distance = 1; distance < kGroup; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// A slot of its own for each lane that wants one, for one atomic operation a warp.
__device__ __forceinline__ int reserve_slot(int* counter, bool wanted) {
  const unsigned wanting = __ballot_sync(kAllLanes, wanted);
  if (wanting == 0) return 0;
  const int first = lane_index() == 0 ? atomicAdd(counter, __popc(wanting)) : 0;
  return __shfl_sync(kAllLanes, first, 0) + count_below(wanting, lane_index());
}

}  // namespace boxforge
