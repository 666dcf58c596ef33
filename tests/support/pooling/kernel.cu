#include "boxforge/kernel.cuh"
#include "steps.cuh"

using namespace boxforge;

template <class T>
__global__ void apply_signs(Tiling tiling, const T* x, const int8_t* signs, int64_t length,
                            float offset, float* signed_values) {
  for (int64_t i : Elements(tiling)) signed_values[i] = float(x[i]) * signs[i % length] + offset;
}

__global__ void add_windows(Tiling tiling, const float* values, int64_t length, int window,
                            float* sums) {
  const int64_t windows = (length + window - 1) / window;
  for (int64_t i : Elements(tiling)) {
    const int64_t first = i % windows * window;
    sums[i] = 0;
    for (int64_t at = first; at < first + window && at < length; ++at) {
      sums[i] += values[i / windows * length + at];
    }
  }
}

struct WindowSums : Kernel {
  int window;
  float offset;

  explicit WindowSums(const Attributes& given) : window(given.integer("window")) {
    offset =
        std::accumulate(given.integers("offsets").begin(), given.integers("offsets").end(), 0.f);
  }

  void prepare(Plan& plan) const override {
    const int64_t values = plan.input(0).size(), sums = plan.output(0).size();
    plan.scratch<float>("signed", values, {0, 1});
    plan.scratch<float>("sums", sums, {1, 2});
    plan.tile(values, 32, 1);
    plan.tile(sums);
    plan.tile(sums);
    if (plan.choose_fast("direct", window % 2 == 0)) return;
    plan.scratch<float>("copy", 2 * values + 1000, {3, 3});
    plan.tile(0);
  }

  void run(Call& call) const override {
    with_float_type(call, 0, [&](auto zero) {
      using T = decltype(zero);
      const int64_t length = call.plan().input(0).dim(-1);
      float *values = call.scratch<float>("signed"), *sums = call.scratch<float>("sums");
      clear(call, call.output<int32_t>(1), call.plan().output(1).size());
      launch(call, apply_signs<T>, call.input<T>(0), call.input<int8_t>(1), length, offset, values);
      launch(call, add_windows, values, length, window, sums);
      launch(call, clamp_scale<T>, sums, call.output<T>(0));
      if (!call.is_fast()) launch(call, clamp_scale<T>, sums, call.output<T>(0));  // An empty one.
    });
  }
};
