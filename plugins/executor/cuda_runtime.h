// Lets a host compiler build CUDA source. A GPU thread runs until it must wait for others; a seeded
// scheduler picks which goes next. Shuffles and votes order no memory, as on a GPU: only
// __syncthreads and __syncwarp do.
#pragma once

#include "atomics.hpp"
#include "collectives.hpp"
#include "executor.hpp"
#include "float_intrinsics.hpp"
#include "integer_intrinsics.hpp"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// A host thread runs one block at a time. shared_variables.hpp finds these by their tag.
#define __shared__ __attribute__((used, abi_tag("block_shared"))) thread_local

template <class Value>
Value __ldg(const Value* address) {
  return *address;
}

[[noreturn]] inline void __trap(int line = __builtin_LINE()) {
  cpu_executor::trap("the kernel called __trap", line);
}
