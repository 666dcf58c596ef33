// CUDA's half precision. A float has enough bits that +, -, * and / through it round correctly.
#pragma once

#include <type_traits>

#include "cuda_runtime.h"

namespace cpu_executor {

inline float float_of_half(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fff, sign = uint32_t(bits & 0x8000) << 16;
  if (magnitude >= 0x7c00) return same_bits<float>(sign | 0x7f800000 | magnitude << 13);
  if (magnitude >= 0x400) return same_bits<float>(sign | ((magnitude << 13) + (112 << 23)));
  return same_bits<float>(sign | same_bits<uint32_t>(float(magnitude) * 0x1p-24f));
}

// To the nearest, and ties to even. From a double, since going through a float would round twice.
inline uint16_t half_of(double value) {
  const uint64_t bits = same_bits<uint64_t>(value);
  const unsigned sign = unsigned(bits >> 48) & 0x8000;
  const double magnitude = fabs(value);
  if (value != value) return 0x7fff;
  if (magnitude >= 65520) return uint16_t(sign | 0x7c00);
  // Doubles near 2^28 are as far apart as subnormal halves, so the sum does the rounding.
  if (magnitude < 0x1p-14) return uint16_t(sign | same_bits<uint64_t>(magnitude + 0x1p28));
  const uint64_t rebased = same_bits<uint64_t>(magnitude) - (uint64_t(1023 - 15) << 52);
  return uint16_t(sign | (rebased + (uint64_t(1) << 41) - 1 + (rebased >> 42 & 1)) >> 42);
}

}  // namespace cpu_executor

struct __attribute__((may_alias)) __half {
  __half() = default;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  __half(Number value) : __x(cpu_executor::half_of(double(value))) {}
  operator float() const { return cpu_executor::float_of_half(__x); }

 private:
  uint16_t __x;
};

struct __attribute__((may_alias, aligned(4))) __half2 {
  __half2() = default;
  __half2(__half x, __half y) : x(x), y(y) {}
  __half x, y;
};

using half = __half;
using half2 = __half2;

inline float __half2float(__half value) { return value; }
inline __half __float2half(float value) { return value; }
inline __half __float2half_rn(float value) { return value; }
inline __half __double2half(double value) { return value; }
inline __half __int2half_rn(int value) { return value; }
inline int __half2int_rn(__half value) { return __float2int_rn(value); }
inline unsigned short __half_as_ushort(__half value) {
  return cpu_executor::same_bits<uint16_t>(value);
}
inline __half __ushort_as_half(unsigned short bits) {
  return cpu_executor::same_bits<__half>(bits);
}
inline short __half_as_short(__half value) { return short(__half_as_ushort(value)); }
inline __half __short_as_half(short bits) { return __ushort_as_half(uint16_t(bits)); }

inline __half2 make_half2(__half x, __half y) { return {x, y}; }
inline __half2 __halves2half2(__half x, __half y) { return {x, y}; }
inline __half2 __half2half2(__half both) { return {both, both}; }
inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline __half2 __float2half2_rn(float both) { return {both, both}; }
inline __half2 __float22half2_rn(float2 pair) { return {pair.x, pair.y}; }
inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
inline __half __low2half(__half2 pair) { return pair.x; }
inline __half __high2half(__half2 pair) { return pair.y; }
inline float __low2float(__half2 pair) { return pair.x; }
inline float __high2float(__half2 pair) { return pair.y; }

// As under nvcc, an operator between a half and a float is ambiguous.
#define EXECUTOR_ARITHMETIC(name, pair_name, op)                                              \
  inline __half name(__half a, __half b) { return float(a) op float(b); }                     \
  inline __half2 pair_name(__half2 a, __half2 b) { return {name(a.x, b.x), name(a.y, b.y)}; } \
  inline __half operator op(__half a, __half b) { return name(a, b); }                        \
  inline __half2 operator op(__half2 a, __half2 b) { return pair_name(a, b); }                \
  inline __half& operator op## = (__half & a, __half b) { return a = a op b; }                \
  inline __half2& operator op## = (__half2 & a, __half2 b) { return a = a op b; }
#define EXECUTOR_COMPARISON(name, op)                                   \
  inline bool name(__half a, __half b) { return float(a) op float(b); } \
  inline bool operator op(__half a, __half b) { return name(a, b); }

EXECUTOR_ARITHMETIC(__hadd, __hadd2, +)
EXECUTOR_ARITHMETIC(__hsub, __hsub2, -)
EXECUTOR_ARITHMETIC(__hmul, __hmul2, *)
EXECUTOR_ARITHMETIC(__hdiv, __h2div, /)
EXECUTOR_COMPARISON(__heq, ==)
EXECUTOR_COMPARISON(__hlt, <)
EXECUTOR_COMPARISON(__hle, <=)
EXECUTOR_COMPARISON(__hgt, >)
EXECUTOR_COMPARISON(__hge, >=)
EXECUTOR_COMPARISON(__hneu, !=)
#undef EXECUTOR_ARITHMETIC
#undef EXECUTOR_COMPARISON

inline unsigned __hle2_mask(__half2 a, __half2 b) {
  return (a.x <= b.x ? 0xffffu : 0) | (a.y <= b.y ? 0xffff0000u : 0);
}
inline unsigned __heq2_mask(__half2 a, __half2 b) { return __hle2_mask(a, b) & __hle2_mask(b, a); }

inline bool __hne(__half a, __half b) { return a < b || a > b; }
inline bool __hisnan(__half value) { return value != value; }
inline __half __hneg(__half value) { return -float(value); }
inline __half __habs(__half value) { return fabsf(value); }
inline __half operator-(__half value) { return __hneg(value); }
inline __half __hfma(__half a, __half b, __half c) { return double(a) * double(b) + double(c); }

// NaN loses, and -0 is less than +0.
inline __half __hmax(__half a, __half b) {
  return a == b ? __ushort_as_half(__half_as_ushort(a) & __half_as_ushort(b)) : __half(fmaxf(a, b));
}
inline __half __hmin(__half a, __half b) { return -__hmax(-a, -b); }

inline __half2 __hneg2(__half2 pair) { return {-pair.x, -pair.y}; }
inline __half2 __hmax2(__half2 a, __half2 b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }
inline __half2 __hmin2(__half2 a, __half2 b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }
inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
