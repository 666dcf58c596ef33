// Moves a struct 16 bytes at a time. Left to itself, nvcc moves each field on its own.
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

}  // namespace boxforge
