#include "boxforge/kernel.cuh"

using namespace boxforge;

template <class T>
__global__ void clamp_scale(Tiling tiling, const T* x, T* y, float low, float high, float scale) {
  for (int64_t i : Elements(tiling)) y[i] = T(fminf(fmaxf(x[i], low), high) * scale);
}

struct ClampScale : Kernel {
  const float low, high, scale;

  explicit ClampScale(const Attributes& given)
      : low(given.real("low")), high(given.real("high")), scale(given.real("scale")) {}

  void prepare(Plan& plan) const override { plan.tile(plan.input(0).size()); }

  void run(Call& call) const override {
    with_float_type(call, 0, [&](auto zero) {
      using T = decltype(zero);
      launch(call, clamp_scale<T>, call.input<T>(0), call.output<T>(0), low, high, scale);
    });
  }
};
