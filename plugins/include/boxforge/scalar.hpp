// FP32 helpers for both host and device.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define BF_INLINE __host__ __device__ __forceinline__
#else
#define BF_INLINE inline
#endif

namespace boxforge {

template <class To, class From>
BF_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Half {
  uint16_t bits;
};

BF_INLINE float to_float(float value) { return value; }

BF_INLINE float to_float(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  // Multiplying rebases the exponent and normalises subnormals, with no branch to stop SIMD.
  const uint32_t magnitude = uint32_t(value.bits & 0x7fff) << 13;
  const uint32_t rebased = bit_cast<uint32_t>(bit_cast<float>(magnitude) * 0x1p112f);
  const uint32_t infinite_or_nan = magnitude >= (0x7c00u << 13) ? 0x7f800000u : 0u;
  return bit_cast<float>(rebased | infinite_or_nan | uint32_t(value.bits & 0x8000) << 16);
#endif
}

#ifdef __CUDA_ARCH__
BF_INLINE float lesser(float a, float b) { return fminf(a, b); }
BF_INLINE float greater(float a, float b) { return fmaxf(a, b); }
#else
// x86 has no instruction for fminf's NaN rule, so the host would call the library.
BF_INLINE float lesser(float a, float b) { return a < b ? a : b; }
BF_INLINE float greater(float a, float b) { return a > b ? a : b; }
#endif

BF_INLINE int lesser(int a, int b) { return a < b ? a : b; }
BF_INLINE float clamp(float value, float low, float high) {
  return lesser(greater(value, low), high);
}
BF_INLINE float squared(float value) { return value * value; }
BF_INLINE bool is_finite(float value) { return fabsf(value) < INFINITY; }
BF_INLINE float sigmoid(float logit) { return 1.0f / (1.0f + expf(-logit)); }

struct Direction {
  float cos, sin;
};

// Within 2e-7 up to 1e5 radians. CUDA's sincosf would bring FP64 code and a stack frame.
BF_INLINE Direction direction_of(float angle) {
  constexpr float kRounder = 0x1.8p23f;  // Adding this leaves the nearest integer in the low bits.
  const float shifted = fmaf(angle, 0.63661977f, kRounder);
  const uint32_t quadrant = bit_cast<uint32_t>(shifted);
  const float quarter_turns = shifted - kRounder;
  float x = fmaf(quarter_turns, -0x1.921fb6p0f, angle);
  x = fmaf(quarter_turns, 0x1.777a5cp-25f, x);

  const float x2 = x * x;
  const float sin =
      x + x * x2 * (-1.f / 6 + x2 * (1.f / 120 + x2 * (-1.f / 5040 + x2 * (1.f / 362880))));
  const float cos_rest = 1.f / 24 + x2 * (-1.f / 720 + x2 * (1.f / 40320 - x2 * (1.f / 3628800)));
  const float cos = 1.f + x2 * (-0.5f + x2 * cos_rest);
  const Direction turned = quadrant & 1 ? Direction{-sin, cos} : Direction{cos, sin};
  return quadrant & 2 ? Direction{-turned.cos, -turned.sin} : turned;
}

}  // namespace boxforge
