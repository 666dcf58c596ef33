// Hands out one image's candidates in exact order, a round at a time. Suppression usually reaches
// max_det within the first round, so the rest of a crowded image is never sorted.
#pragma once

#include "boxforge/candidates.hpp"
#include "cuda/block.cuh"

namespace boxforge {

constexpr int kDigitBits = 10;
// A round's most keys, and the histogram's buckets.
constexpr int kRoundSize = 1 << kDigitBits;
static_assert(kRoundSize == kBlockThreads);
// A guess at a round's floor looks at one key in this many.
constexpr int kSampleStep = 16;
constexpr Key kAboveAllKeys = ~Key(0);

struct SelectStorage {
  Key keys[kRoundSize];
  int histogram[kRoundSize];
  int warp_totals[kBlockWarps];
  int split_digit, above_split, gathered;
};

// An image's candidates, in no order.
struct KeyList {
  const Key* keys;
  int count;

  // Shares out every `step`th key between the block's threads.
  template <class Visit>
  __device__ __forceinline__ void scan(int step, Visit visit) const {
    constexpr int kInFlight = 8;
    const unsigned stride = unsigned(step) * kBlockThreads, end = unsigned(count);
    for (unsigned first = threadIdx.x * step; first < end; first += kInFlight * stride) {
      Key loaded[kInFlight];
#pragma unroll
      for (int load = 0; load < kInFlight; ++load) {
        loaded[load] = first + load * stride < end ? keys[first + load * stride] : 0;
      }
#pragma unroll
      for (const Key key : loaded) {
        if (key != 0) visit(key);
      }
    }
  }
};

// Radix selection: a floor with half a round to a round of keys between it and `ceiling`.
// More than a round of keys must lie below `ceiling`.
__device__ __forceinline__ Key find_floor(KeyList list, Key ceiling, SelectStorage& shared) {
  const int thread = int(threadIdx.x);
  Key prefix = 0;
  int above = 0;
  // At a shift of 4 a bucket holds at most 16 keys, so the loop ends there at the latest.
  for (int shift = 64 - kDigitBits;; shift -= kDigitBits) {
    shared.histogram[thread] = 0;
    __syncthreads();
    list.scan(1, [&](Key key) {
      if (key < ceiling && key >> shift >> kDigitBits == prefix) {
        atomicAdd(&shared.histogram[(key >> shift) % kRoundSize], 1);
      }
    });
    __syncthreads();
    const int digit = kRoundSize - 1 - thread, own = shared.histogram[digit];
    const int before = above + block_sums(own, shared.warp_totals).before;
    if (before <= kRoundSize && before + own > kRoundSize) {
      shared.split_digit = digit;
      shared.above_split = before;
    }
    __syncthreads();
    prefix = prefix << kDigitBits | Key(shared.split_digit);
    above = shared.above_split;
    if (above >= kRoundSize / 2) return (prefix + 1) << shift;
  }
}

// Bitonic sort, greatest first, with a key in each thread's registers. Steps within a warp are
// shuffles; only the longer ones go through shared memory. Zeros follow the `count` keys.
__device__ __forceinline__ void sort_descending(Key* keys, int count) {
  const int thread = int(threadIdx.x);
  int size = kWarp;
  while (size < count) size *= 2;
  const bool active = thread < size;
  Key own = thread < count ? keys[thread] : 0;
  for (int run = 2; run <= size; run *= 2) {
    const auto keep_one = [&](Key other, int distance) {
      const bool wants_greater = ((thread & run) == 0) == ((thread & distance) == 0);
      if (wants_greater == (other > own)) own = other;
    };
    for (int distance = run / 2; distance >= kWarp; distance /= 2) {
      if (active) keys[thread] = own;
      __syncthreads();
      if (active) keep_one(keys[thread ^ distance], distance);
      __syncthreads();
    }
    if (!active) continue;
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance < run) keep_one(__shfl_xor_sync(kAllLanes, own, distance), distance);
    }
  }
  keys[thread] = own;
  __syncthreads();
}

// Sorts into `samples` each thread's best of every `step`th key below `ceiling`. About `step` keys
// lie between neighbours at the top, and more further down if a thread has several to choose from.
__device__ __forceinline__ void sort_sample(KeyList list, int step, Key ceiling, Key* samples) {
  Key best = 0;
  list.scan(step, [&](Key key) {
    if (key < ceiling && key > best) best = key;
  });
  samples[threadIdx.x] = best;
  sort_descending(samples, lesser(divide_up(list.count, step), kRoundSize));
}

// Sorts a sample into `samples`, and returns how many of them reach a little past the best `depth`
// keys. Beyond the last one, a sample is 0.
__device__ __forceinline__ int sample_to_depth(KeyList list, int depth, Key* samples) {
  constexpr int kSamplesInDepth = kRoundSize / 2, kMostRead = 16 * kBlockThreads;
  const int step = greater(divide_up(depth, kSamplesInDepth), list.count / kMostRead);
  sort_sample(list, step, kAboveAllKeys, samples);
  return depth / step + depth / step / 16 + 8;
}

// Counts the keys from `floor` up to `ceiling`. If they fit, they are then in shared.keys.
// `above` grows by the number of greater keys that this thread saw.
__device__ __forceinline__ int gather(KeyList list, Key floor, Key ceiling, int& above,
                                      SelectStorage& shared) {
  if (threadIdx.x == 0) shared.gathered = 0;
  __syncthreads();
  list.scan(1, [&](Key key) {
    if (key < floor) return;
    if (key >= ceiling) return void(++above);
    const int slot = atomicAdd(&shared.gathered, 1);
    if (slot < kRoundSize) shared.keys[slot] = key;
  });
  __syncthreads();
  const int gathered = shared.gathered;
  __syncthreads();
  return gathered;
}

// Sorts into shared.keys the best keys from `floor` up to `ceiling`, and returns their number: all
// of them if they fit, and otherwise half a round or more.
__device__ __forceinline__ int select_round(KeyList list, Key floor, Key ceiling, int& above,
                                            SelectStorage& shared) {
  for (;; floor = find_floor(list, ceiling, shared)) {
    above = 0;
    const int gathered = gather(list, floor, ceiling, above, shared);
    if (gathered > kRoundSize) continue;
    sort_descending(shared.keys, gathered);
    return gathered;
  }
}

// The same for the best of the `remaining` keys below `ceiling`. A good guess makes that one pass
// over a long list, where radix selection makes three or more.
__device__ __forceinline__ int select_next_round(KeyList list, int remaining, Key ceiling,
                                                 SelectStorage& shared) {
  Key floor = 0;
  if (remaining > kRoundSize * kSampleStep) {
    sort_sample(list, kSampleStep, ceiling, shared.keys);
    floor = shared.keys[kRoundSize * 9 / 16 / kSampleStep];
  } else if (remaining > kRoundSize) {
    floor = find_floor(list, ceiling, shared);
  }
  int above;
  return select_round(list, floor, ceiling, above, shared);
}

}  // namespace boxforge
