// The host side of the CUDA runtime, on host memory. Streams run at once.
#pragma once

#include <cstddef>

typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation };
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16 };

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMalloc(void** pointer, size_t size);
cudaError_t cudaFree(void* pointer);
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind);
cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t stream);

// Controls for the tests. The seed decides the order of blocks and threads, and the poison.
extern "C" __attribute__((visibility("default"))) void executor_seed(unsigned seed);
extern "C" __attribute__((visibility("default"))) void executor_multiprocessors(int count);
extern "C" __attribute__((visibility("default"))) int executor_take_stream_operations();
extern "C" __attribute__((visibility("default"))) int executor_take_barriers();
