// Kernels that follow each other closely. From sm_90 on, a kernel may start while the one before it
// still runs, which hides most of a launch. Elsewhere these are ordinary launches.
#pragma once

#include "cuda/device.cuh"

namespace boxforge {

__device__ __forceinline__ void let_next_kernel_start() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Before this, a chained kernel may only read memory that its chain does not write. It must call
// this before it ends, or the next kernel would not be waiting for the earlier ones.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

#ifdef __CUDACC__

// It is the code that counts, and not the GPU: older PTX runs on a newer GPU, and does not wait.
// All chained kernels are of one source file, so the first one asked answers for all.
inline bool can_start_early(const void* kernel) {
  constexpr int kFirstDriverThatCapturesIt = 12030;
  thread_local int asked_of = -1;
  thread_local bool answer = false;
  if (const int device = current_device(); device != asked_of) {
    cudaFuncAttributes attributes;
    int driver = 0;
    check_cuda(cudaFuncGetAttributes(&attributes, kernel));
    check_cuda(cudaDriverGetVersion(&driver));
    answer = attributes.ptxVersion >= 90 && driver >= kFirstDriverThatCapturesIt;
    asked_of = device;
  }
  return answer;
}

// A chain starts with `launch`, so that all earlier work of the stream is done.
template <class Argument>
void launch_chained(void (*kernel)(Argument), dim3 grid, unsigned threads, cudaStream_t stream,
                    Argument argument) {
  const auto address = reinterpret_cast<const void*>(kernel);
  if (!can_start_early(address)) return launch(kernel, grid, threads, stream, argument);
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid, threads, 0, stream, &early, 1};
  void* arguments[] = {&argument};
  check_cuda(cudaLaunchKernelExC(&config, address, arguments));
}

#else

template <class... Arguments>
void launch_chained(Arguments... arguments) {
  launch(arguments...);
}

#endif

}  // namespace boxforge
