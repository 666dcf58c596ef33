// CUDA's short vectors, with its sizes and alignments. Kernels cast arrays to them, hence
// may_alias.
#pragma once

// clang-format off
#define EXECUTOR_VECTORS(name, T) \
  struct __attribute__((may_alias)) name##1 { T x; }; \
  struct __attribute__((may_alias, aligned(2 * sizeof(T)))) name##2 { T x, y; }; \
  struct __attribute__((may_alias)) name##3 { T x, y, z; }; \
  struct __attribute__((may_alias, aligned(sizeof(T) < 4 ? 4 * sizeof(T) : 16))) name##4 { \
    T x, y, z, w; \
  }; \
  inline name##1 make_##name##1(T x) { return {x}; } \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
// clang-format on

EXECUTOR_VECTORS(char, signed char)
EXECUTOR_VECTORS(uchar, unsigned char)
EXECUTOR_VECTORS(short, short)
EXECUTOR_VECTORS(ushort, unsigned short)
EXECUTOR_VECTORS(int, int)
EXECUTOR_VECTORS(uint, unsigned)
EXECUTOR_VECTORS(longlong, long long)
EXECUTOR_VECTORS(ulonglong, unsigned long long)
EXECUTOR_VECTORS(float, float)
EXECUTOR_VECTORS(double, double)
#undef EXECUTOR_VECTORS

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 from) : x(from.x), y(from.y), z(from.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};
