// Loads and stores of structs, where nvcc's own choice is poor.
#pragma once

#include "boxforge/scalar.hpp"
#include "cuda/launch.cuh"

namespace boxforge {

template <class Struct>
struct VectorsOf {
  static_assert(alignof(Struct) == sizeof(uint4));
  static constexpr int kCount = sizeof(Struct) / sizeof(uint4);
  uint4 all[kCount];
};

// 16 bytes at a time, and not field by field.
template <class Struct>
__device__ __forceinline__ Struct load_whole(const Struct& from) {
  VectorsOf<Struct> vectors;
#pragma unroll
  for (int index = 0; index < vectors.kCount; ++index) {
    vectors.all[index] = reinterpret_cast<const uint4*>(&from)[index];
  }
  return bit_cast<Struct>(vectors);
}

template <class Struct>
__device__ __forceinline__ void store_whole(Struct& to, const Struct& value) {
  const auto vectors = bit_cast<VectorsOf<Struct>>(value);
#pragma unroll
  for (int index = 0; index < vectors.kCount; ++index) {
    reinterpret_cast<uint4*>(&to)[index] = vectors.all[index];
  }
}

// A struct of floats, loaded here and not ahead of the loops around.
template <class Struct>
__device__ __forceinline__ Struct load_anew(const Struct& from) {
  struct {
    float all[sizeof(Struct) / sizeof(float)];
  } floats;
#pragma unroll
  for (unsigned index = 0; index < sizeof(Struct) / sizeof(float); ++index) {
    floats.all[index] = reinterpret_cast<const volatile float*>(&from)[index];
  }
  return bit_cast<Struct>(floats);
}

}  // namespace boxforge
