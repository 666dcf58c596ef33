// All that a user's kernel file includes. docs/custom-ops.md walks through it.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>

#include "core/kernel.hpp"
#include "cuda/launch.cuh"
#ifdef EXECUTOR_GUARD
#include "executor/device_guard.hpp"
#endif

namespace boxforge {

template <>
inline constexpr bf_type kTypeOf<__half> = BF_FLOAT16;

// This block's elements are those from `tile_begin` up to `tile_end`.
__device__ __forceinline__ int64_t tile_begin(const Tiling& tiling) {
  return tiling.offset + int64_t(blockIdx.x) * tiling.per_block;
}

__device__ __forceinline__ int64_t tile_end(const Tiling& tiling) {
  const int64_t whole = tile_begin(tiling) + tiling.per_block, end = tiling.offset + tiling.count;
  return whole < end ? whole : end;
}

// This thread's share of them: `for (int64_t index : Elements(tiling))`.
class Elements {
 public:
  struct Iterator {
    __device__ int64_t operator*() const { return index; }
    __device__ void operator++() { index += step; }
    __device__ bool operator!=(const Iterator& end) const { return index < end.index; }

    int64_t index, step;
  };

  __device__ explicit Elements(const Tiling& tiling)
      : first_{tile_begin(tiling) + threadIdx.x, tiling.block}, end_{tile_end(tiling), 0} {}

  __device__ Iterator begin() const { return first_; }
  __device__ Iterator end() const { return end_; }

 private:
  Iterator first_, end_;
};

// Calls `body(half())` or `body(float())`, as input `index` has it.
template <class Body>
void with_float_type(const Call& call, int index, Body body) {
  if (call.plan().input(index).type() == BF_FLOAT16) return body(__half());
  body(float());
}

// Sets `count` elements to zero, ahead of the next launch.
template <class Element>
void clear(Call& call, Element* elements, int64_t count) {
  const auto stream = static_cast<cudaStream_t>(call.stream());
  if (count > 0) check_cuda(cudaMemsetAsync(elements, 0, count * sizeof(Element), stream));
}

// Makes the next launch that `prepare` tiled. The kernel gets that tiling, then the arguments.
template <class... Parameters>
void launch(Call& call, void (*kernel)(Tiling, Parameters...),
            std::common_type_t<Parameters>... arguments) {
  Tiling tiling = call.next_tiling();
#ifdef EXECUTOR_GUARD
  const cpu_executor::DeviceAccess access;  // Also for whatever observes the launch's end.
  if (tiling.count > 0) cpu_executor::check_arguments(arguments...);
#endif
  if (tiling.count > 0) {
    const auto grid = unsigned(tiling.grid), block = unsigned(tiling.block);
#ifdef __CUDACC__
    void* addresses[] = {&tiling, &arguments...};
    const auto stream = static_cast<cudaStream_t>(call.stream());
    check_cuda(
        cudaLaunchKernel(reinterpret_cast<void*>(kernel), grid, block, addresses, 0, stream));
#else
    cpu_executor::run_grid(grid, block, [&] { kernel(tiling, arguments...); });
#endif
  }
  call.finish_launch();
}

}  // namespace boxforge
