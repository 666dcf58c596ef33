// Warp-wide steps. Every lane of the warp must call them.
#pragma once

#include "boxforge/scalar.hpp"
#include "cuda/launch.cuh"

namespace boxforge {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

BF_INLINE int divide_up(unsigned count, unsigned by) { return int((count + by - 1) / by); }

__device__ __forceinline__ int lane_index() { return int(threadIdx.x % kWarp); }
__device__ __forceinline__ int warp_index() { return int(threadIdx.x / kWarp); }

__device__ __forceinline__ int lowest_bit(unsigned bits) { return __ffs(int(bits)) - 1; }
__device__ __forceinline__ int lowest_bit(unsigned long long bits) {
  return __ffsll(static_cast<long long>(bits)) - 1;
}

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

__device__ __forceinline__ int warp_sum(int value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  return sum_of_lanes<kWarp>(value);
#endif
}

// The first of `count` slots for the warp.
__device__ __forceinline__ int reserve_slots(int* counter, int count) {
  return __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(counter, count) : 0, 0);
}

// A slot of its own for each lane that wants one, for one atomic operation a warp.
__device__ __forceinline__ int reserve_slot(int* counter, bool wanted) {
  const unsigned wanting = __ballot_sync(kAllLanes, wanted);
  if (wanting == 0) return 0;
  return reserve_slots(counter, __popc(wanting)) + count_below(wanting, lane_index());
}

}  // namespace boxforge
