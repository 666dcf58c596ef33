// CUDA's functions of floats. Those that a GPU approximates have the C library's accuracy here.
#pragma once

#include <math.h>

#include "executor.hpp"

namespace cpu_executor {

// Keeps the compiler from fusing this operation with the next.
inline float rounded(float value) {
  const volatile float kept = value;
  return kept;
}

// As the GPU's conversion does: it saturates, and NaN gives 0.
inline int to_int(float whole) {
  if (whole != whole) return 0;
  return whole >= 0x1p31f ? INT32_MAX : whole <= -0x1p31f ? INT32_MIN : int(whole);
}
inline unsigned to_unsigned(float whole) {
  return whole >= 0x1p32f ? UINT32_MAX : whole > 0 ? unsigned(whole) : 0;
}

}  // namespace cpu_executor

inline int __float_as_int(float value) { return cpu_executor::same_bits<int>(value); }
inline unsigned __float_as_uint(float value) { return cpu_executor::same_bits<unsigned>(value); }
inline float __int_as_float(int bits) { return cpu_executor::same_bits<float>(bits); }
inline float __uint_as_float(unsigned bits) { return cpu_executor::same_bits<float>(bits); }
inline long long __double_as_longlong(double value) {
  return cpu_executor::same_bits<long long>(value);
}
inline double __longlong_as_double(long long bits) { return cpu_executor::same_bits<double>(bits); }

inline int __float2int_rn(float value) { return cpu_executor::to_int(rintf(value)); }
inline int __float2int_rz(float value) { return cpu_executor::to_int(value); }
inline int __float2int_ru(float value) { return cpu_executor::to_int(ceilf(value)); }
inline int __float2int_rd(float value) { return cpu_executor::to_int(floorf(value)); }
inline unsigned __float2uint_rn(float value) { return cpu_executor::to_unsigned(rintf(value)); }
inline unsigned __float2uint_rz(float value) { return cpu_executor::to_unsigned(value); }
inline unsigned __float2uint_ru(float value) { return cpu_executor::to_unsigned(ceilf(value)); }
inline unsigned __float2uint_rd(float value) { return cpu_executor::to_unsigned(floorf(value)); }
inline float __int2float_rn(int value) { return float(value); }
inline float __uint2float_rn(unsigned value) { return float(value); }

inline float __fadd_rn(float a, float b) {
  return cpu_executor::rounded(a) + cpu_executor::rounded(b);
}
inline float __fsub_rn(float a, float b) { return __fadd_rn(a, -b); }
inline float __fmul_rn(float a, float b) { return cpu_executor::rounded(a * b); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float addend) { return fmaf(a, b, addend); }
inline float __frcp_rn(float value) { return 1.0f / value; }
inline float __fsqrt_rn(float value) { return sqrtf(value); }
inline float __saturatef(float value) { return value >= 1 ? 1.0f : value > 0 ? value : 0.0f; }

// The GPU multiplies by a reciprocal, which is 0 for the largest divisors.
inline float __fdividef(float a, float b) {
  return fabsf(b) > 0x1p126f ? a * copysignf(0.0f, b) : a / b;
}

// Macros, because glibc declares functions of these names.
#define __expf(value) expf(value)
#define __exp10f(value) powf(10.0f, value)
#define __logf(value) logf(value)
#define __log2f(value) log2f(value)
#define __log10f(value) log10f(value)
#define __sinf(angle) sinf(angle)
#define __cosf(angle) cosf(angle)
#define __tanf(angle) tanf(angle)
#define __sincosf(angle, sine, cosine) sincosf(angle, sine, cosine)
#define __powf(base, power) exp2f(float(power) * log2f(base))  // NaN for a negative base.
#define rsqrtf(value) (1.0f / sqrtf(value))

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
inline double min(float a, double b) { return fmin(double(a), b); }
inline double max(float a, double b) { return fmax(double(a), b); }
inline double min(double a, float b) { return fmin(a, double(b)); }
inline double max(double a, float b) { return fmax(a, double(b)); }
