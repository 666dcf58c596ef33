// What a launch needs to know of the GPU.
#pragma once

#include "cuda/launch.cuh"

namespace boxforge {

inline int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device));
  return device;
}

inline int multiprocessor_count() {
  int count = 0;
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, current_device()));
  return count;
}

}  // namespace boxforge
