// Barriers, votes and shuffles. The caller's line tells one such place from another.
#pragma once

#include "executor.hpp"

namespace cpu_executor {

// `source` maps a lane to the one it reads, both counted within a group of `width` lanes.
template <class Value, class Source>
Value shuffle(unsigned mask, Value value, int width, int line, Source source) {
  static_assert(sizeof(Value) <= sizeof(uint64_t));
  if (width < 1 || width > warpSize || (width & (width - 1))) {
    trap("a shuffle's width must be a power of two up to 32", line);
  }
  const int lane = int(threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) & 31;
  const int own = lane & (width - 1), other = source(own, lane - own);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = warp_shuffle(mask, bits, other < width ? lane - own + other : lane, line);
  std::memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

}  // namespace cpu_executor

inline void __syncthreads(int line = __builtin_LINE()) { cpu_executor::block_barrier(false, line); }

inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return int(cpu_executor::block_barrier(vote, line));
}

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(vote, line) != 0;
}

inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(!vote, line) == 0;
}

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  cpu_executor::warp_barrier(mask, line);
}

inline unsigned __ballot_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return cpu_executor::warp_vote(mask, vote, line);
}

inline int __any_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line) != 0;
}

inline int __all_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, !vote, line) == 0;
}

unsigned __activemask() = delete;  // Only a GPU knows which lanes are together: use __ballot_sync.

template <class Value>
Value __shfl_sync(unsigned mask, Value value, int lane, int width = warpSize,
                  int line = __builtin_LINE()) {
  return cpu_executor::shuffle(mask, value, width, line,
                               [=](int, int) { return lane & (width - 1); });
}

template <class Value>
Value __shfl_up_sync(unsigned mask, Value value, unsigned distance, int width = warpSize,
                     int line = __builtin_LINE()) {
  return cpu_executor::shuffle(mask, value, width, line, [step = int(distance & 31)](int own, int) {
    return own < step ? own : own - step;
  });
}

template <class Value>
Value __shfl_down_sync(unsigned mask, Value value, unsigned distance, int width = warpSize,
                       int line = __builtin_LINE()) {
  return cpu_executor::shuffle(mask, value, width, line,
                               [=](int own, int) { return own + int(distance & 31); });
}

// This one may read an earlier group, but not a later one.
template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int bits, int width = warpSize,
                      int line = __builtin_LINE()) {
  return cpu_executor::shuffle(mask, value, width, line, [=](int own, int first) {
    return ((first + own) ^ (bits & 31)) - first;
  });
}
