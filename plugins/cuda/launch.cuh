// The only CUDA syntax that a host compiler cannot read. Kernels launch and take shared memory
// through here, and use no inline PTX, so that the tests can run the same files on a CPU.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace boxforge {

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

#ifdef __CUDACC__

// The block's one instance of `Storage`, uninitialised.
template <class Storage>
__device__ __forceinline__ Storage& block_shared() {
  __shared__ Storage storage;
  return storage;
}

template <class Argument>
void launch(void (*kernel)(Argument), dim3 grid, unsigned threads, cudaStream_t stream,
            Argument argument) {
  // Unlike <<<>>> with cudaGetLastError, this cannot report an earlier call's error as ours.
  void* arguments[] = {&argument};
  check_cuda(
      cudaLaunchKernel(reinterpret_cast<void*>(kernel), grid, threads, arguments, 0, stream));
}

#else

using cpu_executor::block_shared;
using cpu_executor::launch;

#endif

}  // namespace boxforge
