// What kernels and their launches ask of the scheduler.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#include "cuda_runtime_api.h"
#include "vector_types.h"

// Each library in a process has an executor of its own.
#pragma GCC visibility push(hidden)

inline thread_local uint3 threadIdx{}, blockIdx{};
inline thread_local dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace cpu_executor {

unsigned block_barrier(bool vote, int line);             // How many threads voted.
unsigned warp_vote(unsigned mask, bool vote, int line);  // Which lanes voted.
void warp_barrier(unsigned mask, int line);
uint64_t warp_shuffle(unsigned mask, uint64_t value, int source_lane, int line);
void yield();
void* shared_memory(size_t size);
[[noreturn]] void trap(const char* problem, int line);

// Returns when the whole grid has run. Throws std::runtime_error at a fault in the kernel.
void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);
void run_grid(dim3 grid, unsigned threads, const std::function<void()>& kernel);

// Fresh and poisoned for each block.
template <class Storage>
Storage& block_shared() {
  static_assert(sizeof(Storage) <= 48 * 1024 && alignof(Storage) <= 16);
  return *static_cast<Storage*>(shared_memory(sizeof(Storage)));
}

template <class Argument>
void launch(void (*kernel)(Argument), dim3 grid, dim3 block, cudaStream_t, Argument argument) {
  static_assert(sizeof(Argument) <= 4096, "too large for a kernel's parameters");
  run_grid(grid, block, [&] { kernel(argument); });
}

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

}  // namespace cpu_executor

#pragma GCC visibility pop
