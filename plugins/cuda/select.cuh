// Hands out one image's candidates in exact order, a round at a time. Suppression usually reaches
// max_det within the first round, so the rest of a crowded image is never sorted.
#pragma once

#include "boxforge/candidates.hpp"
#include "cuda/warp.cuh"

namespace boxforge {

constexpr int kDigitBits = 10;
// The block's threads, a round's most keys, and the histogram's buckets.
constexpr int kRoundSize = 1 << kDigitBits;
// A sample takes one key in this many.
constexpr int kSampleStep = 16;

struct SelectStorage {
  Key keys[kRoundSize];
  int histogram[kRoundSize];
  int warp_totals[kRoundSize / kWarp];
  int split_digit, above_split, gathered;
};

__device__ __forceinline__ int block_inclusive_sum(int value, int* warp_totals) {
  const int warp = int(threadIdx.x / kWarp);
  const int within_warp = warp_inclusive_sum(value);
  if (lane_index() == kWarp - 1) warp_totals[warp] = within_warp;
  __syncthreads();
  const int earlier = warp_inclusive_sum(lane_index() < warp ? warp_totals[lane_index()] : 0);
  return __shfl_sync(kAllLanes, earlier, kWarp - 1) + within_warp;
}

// Radix selection: a floor with half a round to a round of keys between it and `ceiling`.
// More than a round of keys must lie below `ceiling`.
__device__ __forceinline__ Key find_floor(const Key* keys, int count, Key ceiling,
                                          SelectStorage& shared) {
  const int thread = int(threadIdx.x);
  Key prefix = 0;
  int above = 0;
  // At a shift of 4 a bucket holds at most 16 keys, so the loop ends there at the latest.
  for (int shift = 64 - kDigitBits;; shift -= kDigitBits) {
    shared.histogram[thread] = 0;
    __syncthreads();
    for (int index = thread; index < count; index += kRoundSize) {
      const Key key = keys[index];
      if (key < ceiling && key >> shift >> kDigitBits == prefix) {
        atomicAdd(&shared.histogram[(key >> shift) % kRoundSize], 1);
      }
    }
    __syncthreads();
    const int digit = kRoundSize - 1 - thread, own = shared.histogram[digit];
    const int through = above + block_inclusive_sum(own, shared.warp_totals);
    if (through > kRoundSize && through - own <= kRoundSize) {
      shared.split_digit = digit;
      shared.above_split = through - own;
    }
    __syncthreads();
    prefix = prefix << kDigitBits | Key(shared.split_digit);
    above = shared.above_split;
    if (above >= kRoundSize / 2) return (prefix + 1) << shift;
  }
}

// Bitonic sort, greatest first, with a key in each thread's registers. Steps within a warp are
// shuffles; only the longer ones go through shared memory.
__device__ __forceinline__ void sort_descending(Key* keys, int count) {
  const int thread = int(threadIdx.x);
  int size = kWarp;
  while (size < count) size *= 2;
  const bool active = thread < size;
  Key own = thread < count ? keys[thread] : 0;
  for (int run = 2; run <= size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      Key other = 0;
      if (distance >= kWarp) {
        keys[thread] = own;
        __syncthreads();
        other = keys[thread ^ distance];
        __syncthreads();
      } else if (active) {
        other = __shfl_xor_sync(kAllLanes, own, distance);
      }
      const bool wants_greater = ((thread & run) == 0) == ((thread & distance) == 0);
      if (wants_greater == (other > own)) own = other;
    }
  }
  keys[thread] = own;
  __syncthreads();
}

// A floor from a sample, with probably a little over half a round between it and `ceiling`.
__device__ __forceinline__ Key guess_floor(const Key* keys, int count, Key ceiling,
                                           SelectStorage& shared) {
  Key best = 0;
  for (int index = int(threadIdx.x) * kSampleStep; index < count;
       index += kRoundSize * kSampleStep) {
    if (keys[index] < ceiling && keys[index] > best) best = keys[index];
  }
  shared.keys[threadIdx.x] = best;
  sort_descending(shared.keys, kRoundSize);
  return shared.keys[kRoundSize * 9 / 16 / kSampleStep];
}

// Counts the keys from `floor` up to `ceiling`. If they fit, they are then in shared.keys.
__device__ __forceinline__ int gather(const Key* keys, int count, Key floor, Key ceiling,
                                      SelectStorage& shared) {
  if (threadIdx.x == 0) shared.gathered = 0;
  __syncthreads();
  for (int index = int(threadIdx.x); index < count; index += kRoundSize) {
    const Key key = keys[index];
    if (key < floor || key >= ceiling) continue;
    const int slot = atomicAdd(&shared.gathered, 1);
    if (slot < kRoundSize) shared.keys[slot] = key;
  }
  __syncthreads();
  return shared.gathered;
}

// Puts the best of the `remaining` keys below `ceiling` in shared.keys, and returns their number.
// A good guess makes that one pass over a long list, where radix selection makes three or more.
__device__ __forceinline__ int select_round(const Key* keys, int count, int remaining, Key ceiling,
                                            SelectStorage& shared) {
  int gathered = remaining;
  if (remaining > kRoundSize * kSampleStep) {
    gathered = gather(keys, count, guess_floor(keys, count, ceiling, shared), ceiling, shared);
  } else if (remaining <= kRoundSize) {
    gathered = gather(keys, count, 0, ceiling, shared);
  }
  if (gathered > kRoundSize) {
    gathered = gather(keys, count, find_floor(keys, count, ceiling, shared), ceiling, shared);
  }
  sort_descending(shared.keys, gathered);
  return gathered;
}

}  // namespace boxforge
