#include "boxforge/kernel.cuh"

using namespace boxforge;

// A bare product would make NaN of 0 times infinity.
__device__ float leak(float value, float alpha) { return alpha == 0.0f ? 0.0f : alpha * value; }

template <class T>
__global__ void leaky_forward(Tiling tiling, const T* x, T* y, float alpha) {
  for (int64_t i : Elements(tiling)) y[i] = float(x[i]) < 0.0f ? T(leak(x[i], alpha)) : x[i];
}

// It reads x, not y: with a negative alpha, the sign of y does not tell the side.
template <class T>
__global__ void leaky_backward(Tiling tiling, const T* x, const T* dy, T* dx, float alpha) {
  for (int64_t i : Elements(tiling)) dx[i] = float(x[i]) > 0.0f ? dy[i] : T(leak(dy[i], alpha));
}

struct Leaky : Kernel {
  const float alpha;

  explicit Leaky(const Attributes& given) : alpha(given.real("alpha")) {}

  void prepare(Plan& plan) const override { plan.tile(plan.input(0).size()); }
};

struct LeakyForward : Leaky {
  using Leaky::Leaky;

  void run(Call& call) const override {
    with_float_type(call, 0, [&](auto zero) {
      using T = decltype(zero);
      launch(call, leaky_forward<T>, call.input<T>(0), call.output<T>(0), alpha);
    });
  }
};

struct LeakyBackward : Leaky {
  using Leaky::Leaky;

  void run(Call& call) const override {
    with_float_type(call, 0, [&](auto zero) {
      using T = decltype(zero);
      launch(call, leaky_backward<T>, call.input<T>(0), call.input<T>(1), call.output<T>(0), alpha);
    });
  }
};
