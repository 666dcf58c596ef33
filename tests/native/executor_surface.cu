// What people write in kernels. It must compile under both nvcc and the CPU executor.
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#else
#define KERNEL extern "C" __attribute__((visibility("default"))) void
#endif

template <class Vector>
constexpr bool laid_out(size_t size, size_t alignment) {
  return sizeof(Vector) == size && alignof(Vector) == alignment;
}
static_assert(laid_out<char4>(4, 4) && laid_out<uchar2>(2, 2) && laid_out<uchar3>(3, 1));
static_assert(laid_out<short4>(8, 8) && laid_out<int2>(8, 8) && laid_out<uint4>(16, 16));
static_assert(laid_out<float2>(8, 8) && laid_out<float3>(12, 4) && laid_out<float4>(16, 16));
static_assert(laid_out<double2>(16, 16) && laid_out<half>(2, 2) && laid_out<half2>(4, 4));

constexpr unsigned kAll = ~0u;
__constant__ int kSquares[4] = {0, 1, 4, 9};

__device__ int thread() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
__device__ int block() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
__device__ int global() { return block() * blockDim.x * blockDim.y * blockDim.z + thread(); }

// Fills this thread's row of the output.
template <class Out, class... Values>
__device__ void put(Out* out, Values... values) {
  out += global() * sizeof...(values);
  ((*out++ = Out(values)), ...);
}

KERNEL positions(int* turn, int* __restrict__ out) {
  put(out, threadIdx.x, threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z, (*turn)++);
}

KERNEL stack_addresses(int*, uint64_t* out) {
  volatile char local = 0;
  put(out, reinterpret_cast<uint64_t>(&local));
}

template <class Value>
__device__ Value block_sum(Value value) {
  __shared__ Value parts[1024];
  parts[thread()] = value;
  __syncthreads();
  Value sum = 0;
  for (unsigned at = 0; at < blockDim.x * blockDim.y; ++at) sum += parts[at];
  return sum;
}

KERNEL block_sums(const int* __restrict__ in, int* out) {
  put(out, block_sum(__ldg(in + global())));
}

KERNEL unwritten_shared(int*, float* out) {
  static __shared__ __align__(16) float values[64];
  put(out, values[thread()]);
  values[thread()] = 0;
}

KERNEL votes(const int* in, unsigned* out) {
  const int vote = in[global()];
  if (vote < 0) return;
  put(out, __syncthreads_count(vote), __syncthreads_and(vote) != 0, __syncthreads_or(vote) != 0,
      __ballot_sync(kAll, vote), __all_sync(kAll, vote) != 0, __any_sync(kAll, vote) != 0);
}

KERNEL shuffles(const int* width, int* out) {
  const int lane = thread() % warpSize;
  put(out, __shfl_sync(kAll, lane, 11, *width), __shfl_up_sync(kAll, lane, 3, *width),
      __shfl_down_sync(kAll, lane, 3, *width), __shfl_xor_sync(kAll, lane, 9, *width),
      __shfl_xor_sync(kAll, half(lane), 1));
}

KERNEL atomics(const int* in, int* out) {
  const int value = in[global()];
  unsigned* const bits = reinterpret_cast<unsigned*>(out);
  atomicAdd(reinterpret_cast<unsigned long long*>(out), unsigned(value));
  atomicAdd(out + 2, value);
  atomicSub(out + 3, value);
  atomicMin(out + 4, value);
  atomicMax(out + 5, value);
  atomicMax(bits + 6, value);
  atomicXor(out + 7, value);
  atomicOr(out + 8, value & 0x505);
  atomicInc(bits + 9, 6);
  atomicDec(bits + 10, 6);
  atomicAdd(reinterpret_cast<float*>(out + 11), 0.5f);
  while (atomicCAS(out + 12, 0, 1)) {
  }
  const int count = out[13];
  __threadfence();
  out[13] = count + 1;
  atomicExch(out + 12, 0);
}

KERNEL integers(const int4* in, int* out) {
  const int a = in[global()].x, b = in[global()].y, c = in[global()].z;
  const unsigned u = a, v = b, w = c;
  put(out, __dp4a(a, b, c), __dp4a(u, v, w),
      __dp4a(make_char4(a, 0, 0, b), make_char4(b, 0, 0, a), 0), __mulhi(a, b), __umulhi(u, v),
      __clz(a), __brev(u), __byte_perm(u, v, w), min(a, b), min(a, v), kSquares[a & 3]);
}

KERNEL floats(const float* in, double* out) {
  const float x = in[global()];
  put(out, __float2int_rn(x), __float2int_rz(x), __float2int_ru(x), __float2int_rd(x),
      __float2uint_rn(x), __saturatef(x), max(x, 1.0f),
      __int_as_float(__float_as_uint(x) ^ 1u << 31), __fadd_rn(__fmul_rn(x, x), -1),
      __fmaf_rn(x, x, -1), __expf(x), __logf(x), rsqrtf(x), __fdividef(3, x));
}

KERNEL from_half(const half* in, float* out) { put(out, __half2float(in[global()])); }
KERNEL to_half(const float* in, half* out) {
  put(out, in[global()], __float2half_rn(in[global()]));
}
KERNEL double_to_half(const double* in, half* out) { put(out, in[global()]); }

KERNEL half_arithmetic(const half2* in, half* out) {
  const half2 pair = in[global()];
  const half a = __low2half(pair), b = pair.y;
  put(out, a + b, a - b, a * b, a / b, __hfma(a, b, a), __hmax(a, b), __hmin(a, b), int(a < b),
      __high2half(pair * __float2half2_rn(3)));
}

KERNEL faults(const int* which, int*) {
  if (*which == 0 && thread() == 5) __trap();
  if (*which == 1 && thread() % 2) __syncthreads();
  if (*which == 2 && thread() % 2) __syncwarp();
  if (*which == 3) __syncwarp(1);
  if (*which == 4 && thread() < 2) __shfl_sync(3, 0, 2);
  __syncthreads();
  if (*which == 5 && thread() % 2) __syncthreads();
}

#ifndef __CUDACC__
#include <stdio.h>

#include <stdexcept>

KERNEL run(void (*kernel)(void*, void*), const dim3* sizes, void* in, void* out, char* error) {
  try {
    cpu_executor::run_grid(sizes[0], sizes[1], [&] { kernel(in, out); });
  } catch (const std::runtime_error& problem) {
    snprintf(error, 200, "%s", problem.what());
  }
}
#endif
