// Lets a host compiler build CUDA source. Each GPU thread is a fiber that runs until it must wait
// for others; a seeded scheduler picks which goes next. Shuffles and votes order no memory, as on
// a GPU: only __syncthreads and __syncwarp do.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#include "cuda_runtime_api.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

namespace cpu_executor {

enum class WarpStep { kSync, kBallot, kShuffle };

dim3 thread_index();
dim3 block_index();
void block_barrier(int line);
uint64_t warp_step(WarpStep step, unsigned mask, uint64_t value, int source_lane, int line);
void yield();
void* shared_memory(size_t size);
void run_grid(dim3 grid, unsigned threads, const std::function<void()>& kernel);

// Fresh and poisoned for each block.
template <class Storage>
Storage& block_shared() {
  static_assert(sizeof(Storage) <= 48 * 1024 && alignof(Storage) <= 16);
  return *static_cast<Storage*>(shared_memory(sizeof(Storage)));
}

template <class Argument>
void launch(void (*kernel)(Argument), dim3 grid, unsigned threads, cudaStream_t,
            Argument argument) {
  static_assert(sizeof(Argument) <= 4096, "too large for a kernel's parameters");
  run_grid(grid, threads, [&] { kernel(argument); });
}

inline int lane() { return int(thread_index().x % 32); }

template <class Value>
Value shuffle(unsigned mask, Value value, int source_lane, int line) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  if (source_lane < 0 || source_lane > 31) source_lane = lane();
  bits = warp_step(WarpStep::kShuffle, mask, bits, source_lane, line);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace cpu_executor

#define threadIdx cpu_executor::thread_index()
#define blockIdx cpu_executor::block_index()

inline void __syncthreads(int line = __builtin_LINE()) { cpu_executor::block_barrier(line); }

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  cpu_executor::warp_step(cpu_executor::WarpStep::kSync, mask, 0, 0, line);
}

inline unsigned __ballot_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return unsigned(cpu_executor::warp_step(cpu_executor::WarpStep::kBallot, mask, vote, 0, line));
}

template <class Value>
Value __shfl_sync(unsigned mask, Value value, int lane, int line = __builtin_LINE()) {
  return cpu_executor::shuffle(mask, value, lane & 31, line);
}

template <class Value>
Value __shfl_up_sync(unsigned mask, Value value, int distance, int line = __builtin_LINE()) {
  return cpu_executor::shuffle(mask, value, cpu_executor::lane() - distance, line);
}

template <class Value>
Value __shfl_down_sync(unsigned mask, Value value, int distance, int line = __builtin_LINE()) {
  return cpu_executor::shuffle(mask, value, cpu_executor::lane() + distance, line);
}

template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int bits, int line = __builtin_LINE()) {
  return cpu_executor::shuffle(mask, value, cpu_executor::lane() ^ bits, line);
}

inline int atomicAdd(int* address, int amount) {
  cpu_executor::yield();
  return __atomic_fetch_add(address, amount, __ATOMIC_RELAXED);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
