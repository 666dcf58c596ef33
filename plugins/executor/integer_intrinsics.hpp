// CUDA's functions of integers.
#pragma once

#include "executor.hpp"

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }

inline unsigned __brev(unsigned bits) {
  bits = (bits & 0x55555555) << 1 | (bits >> 1 & 0x55555555);
  bits = (bits & 0x33333333) << 2 | (bits >> 2 & 0x33333333);
  return __builtin_bswap32((bits & 0x0f0f0f0f) << 4 | (bits >> 4 & 0x0f0f0f0f));
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int at = 0; at < 4; ++at) {
    result |= unsigned(bytes >> 8 * (selectors >> 4 * at & 7) & 0xff) << 8 * at;
  }
  return result;
}

inline int __mulhi(int a, int b) { return int(int64_t(a) * b >> 32); }
inline unsigned __umulhi(unsigned a, unsigned b) { return unsigned(uint64_t(a) * b >> 32); }
inline long long __mul64hi(long long a, long long b) { return __int128_t(a) * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return __uint128_t(a) * b >> 64;
}

inline int __dp4a(char4 a, char4 b, int sum) {
  return int(unsigned(sum) + unsigned(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w));
}
inline unsigned __dp4a(uchar4 a, uchar4 b, unsigned sum) {
  return sum + unsigned(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w);
}
inline int __dp4a(int a, int b, int sum) {
  return __dp4a(cpu_executor::same_bits<char4>(a), cpu_executor::same_bits<char4>(b), sum);
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  return __dp4a(cpu_executor::same_bits<uchar4>(a), cpu_executor::same_bits<uchar4>(b), sum);
}

// A signed and an unsigned operand are compared as unsigned.
#define EXECUTOR_MIN_MAX(R, A, B)                              \
  inline R min(A a, B b) { return (R)a < (R)b ? (R)a : (R)b; } \
  inline R max(A a, B b) { return (R)a > (R)b ? (R)a : (R)b; }
#define EXECUTOR_BOTH_SIGNS(T)                         \
  EXECUTOR_MIN_MAX(T, T, T)                            \
  EXECUTOR_MIN_MAX(unsigned T, unsigned T, unsigned T) \
  EXECUTOR_MIN_MAX(unsigned T, T, unsigned T)          \
  EXECUTOR_MIN_MAX(unsigned T, unsigned T, T)

EXECUTOR_BOTH_SIGNS(int)
EXECUTOR_BOTH_SIGNS(long)
EXECUTOR_BOTH_SIGNS(long long)
#undef EXECUTOR_BOTH_SIGNS
#undef EXECUTOR_MIN_MAX
