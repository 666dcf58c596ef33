#pragma once

#include <numeric>

// The clamp example has a kernel of this name too.
template <class T>
__global__ void clamp_scale(boxforge::Tiling tiling, const float* from, T* to) {
  for (int64_t i : boxforge::Elements(tiling)) to[i] = T(from[i]);
}
