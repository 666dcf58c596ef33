// Device memory, of the executor or of the real CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "case.hpp"

using DeviceMemory = std::unique_ptr<void, cudaError_t (*)(void*)>;

inline void check(cudaError_t status) {
  require(status == cudaSuccess, cudaGetErrorString(status));
}

inline DeviceMemory allocate(size_t size) {
  void* pointer = nullptr;
  check(cudaMalloc(&pointer, size));
  return {pointer, cudaFree};
}

inline DeviceMemory upload(const Bytes& bytes) {
  DeviceMemory memory = allocate(bytes.size());
  check(cudaMemcpy(memory.get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
  return memory;
}

inline Bytes download(const void* memory, size_t size) {
  Bytes bytes(size);
  check(cudaMemcpy(bytes.data(), memory, size, cudaMemcpyDeviceToHost));
  return bytes;
}
