// Faults that only some attributes, some values or a real GPU show, and their correct kin.
#include <vector>

#include "boxforge/kernel.cuh"

using namespace boxforge;

struct OnePerOutput : Kernel {
  void prepare(Plan& plan) const override { plan.tile(plan.output(0).size()); }
};

__global__ void by_value(Tiling tiling, const float* x, float* y, float factor) {
  for (int64_t i : Elements(tiling)) y[i] = x[i] * factor;
}

__global__ void by_pointer(Tiling tiling, const float* x, float* y, const float* factor, int at) {
  for (int64_t i : Elements(tiling)) y[i] = x[i] * (factor ? factor[at] : 1);
}

struct HostRead : OnePerOutput {
  void run(Call& call) const override {
    launch(call, by_value, call.input<float>(0), call.output<float>(0), *call.input<float>(1));
  }
};

struct HostPointer : OnePerOutput {
  const std::vector<float> factor{2};

  void run(Call& call) const override {
    launch(call, by_pointer, call.input<float>(0), call.output<float>(0), factor.data(), 0);
  }
};

// Pointers that a GPU takes: to memory of the op's own, null, and just outside a buffer.
struct SoundPointers : Kernel {
  float* two = nullptr;

  SoundPointers() {
    const float value = 2;
    check_cuda(cudaMalloc(reinterpret_cast<void**>(&two), sizeof value));
    check_cuda(cudaMemcpy(two, &value, sizeof value, cudaMemcpyHostToDevice));
  }
  ~SoundPointers() override { cudaFree(two); }

  void prepare(Plan& plan) const override {
    for (int launch = 0; launch < 3; ++launch) plan.tile(plan.output(0).size());
  }

  void run(Call& call) const override {
    float* y = call.output<float>(0);
    launch(call, by_pointer, call.input<float>(0), y, two, 0);
    launch(call, by_pointer, y, y, nullptr, 0);
    launch(call, by_pointer, y, y, call.input<float>(1) - 1, 1);
  }
};

__global__ void double_rows(Tiling tiling, const float* x, float* y, int64_t width) {
  for (int64_t row : Elements(tiling)) {
    int64_t at = row * width;
    for (; at + 4 <= (row + 1) * width; at += 4) {
      const float4 four = *reinterpret_cast<const float4*>(x + at);
      y[at] = 2 * four.x, y[at + 1] = 2 * four.y, y[at + 2] = 2 * four.z, y[at + 3] = 2 * four.w;
    }
    for (; at < (row + 1) * width; ++at) y[at] = 2 * x[at];
  }
}

struct Misaligned : Kernel {
  void prepare(Plan& plan) const override { plan.tile(plan.input(0).dim(0)); }

  void run(Call& call) const override {
    launch(call, double_rows, call.input<float>(0), call.output<float>(0),
           call.plan().input(0).dim(1));
  }
};

// Where `mode` is 1, it misses its last tile, or else only a last tile of one element.
template <bool kOnlyAtBoundary>
struct Negate : Kernel {
  const bool negates;

  explicit Negate(const Attributes& given) : negates(given.integer("mode") == 1) {}

  void prepare(Plan& plan) const override {
    const int64_t count = plan.output(0).size(), rest = count % 1024;
    const bool slips = negates && count > 1024 && (!kOnlyAtBoundary || rest == 1);
    plan.tile(slips ? count - rest : count);
  }

  void run(Call& call) const override {
    launch(call, by_value, call.input<float>(0), call.output<float>(0), negates ? -1 : 1);
  }
};

struct NumberMissesTile : Negate<false> {
  using Negate::Negate;
};

struct ChoiceMissesBoundary : Negate<true> {
  using Negate::Negate;
};

enum Slip {
  kNone,
  kWrongForLargeStep,
  kFrozenHeight,
  kOddWrite,
  kTruncates,
  kOverflows,
  kCoarseNearZero
};

// Every step-th row and column.
__global__ void subsample(Tiling tiling, const float* x, float* y, int64_t height, int64_t width,
                          int step, Slip slip) {
  if (slip == kFrozenHeight) height = 64;
  const int64_t rows = height / step, columns = width / step;
  for (int64_t i : Elements(tiling)) {
    const int64_t plane = i / columns / rows, row = i / columns % rows;
    y[i] = x[(plane * height + row * step) * width + i % columns * step];
    if (slip == kWrongForLargeStep && step > 8) y[i] = 0;
    if (slip == kOddWrite && i % 2 == 0 && i + 1 == tiling.count) y[i + 1] = 0;
  }
}

template <Slip kSlip>
struct Subsampling : OnePerOutput {
  const int step;

  explicit Subsampling(const Attributes& given) : step(given.integer("step")) {}

  void run(Call& call) const override {
    const TensorShape x = call.plan().input(0);
    launch(call, subsample, call.input<float>(0), call.output<float>(0), x.dim(2), x.dim(3), step,
           kSlip);
  }
};

template <class T>
__global__ void quantise(Tiling tiling, const T* x, int8_t* y, float scale, int zero, Slip slip) {
  for (int64_t i : Elements(tiling)) {
    const float value = float(x[i]) / scale + zero;
    y[i] = int8_t(fminf(fmaxf(slip == kTruncates ? value : rintf(value), -128), 127));
  }
}

template <Slip kSlip>
struct Quantising : OnePerOutput {
  const float scale;
  const int zero;

  explicit Quantising(const Attributes& given)
      : scale(given.real("scale")), zero(given.integer("zero")) {}

  void run(Call& call) const override {
    with_float_type(call, 0, [&](auto sample) {
      using T = decltype(sample);
      launch(call, quantise<T>, call.input<T>(0), call.output<int8_t>(0), scale, zero, kSlip);
    });
  }
};

// A sum of terms that cancel on tiny inputs, magnify the rounding of large ones, and overflow.
__global__ void curve(Tiling tiling, const float* x, float* y, float* power, Slip slip) {
  for (int64_t i : Elements(tiling)) {
    const float e = expf(x[i]), sigmoid = slip == kOverflows ? e / (1 + e) : 1 / (1 + 1 / e);
    y[i] = sigmoid - 0.5f + sinf(x[i] * 1.7f);
    if (slip == kCoarseNearZero && fabsf(x[i]) < 1e-3f) y[i] *= 0.995f;
    power[i] = e < INFINITY ? e : 0;
  }
}

template <Slip kSlip>
struct Curving : OnePerOutput {
  explicit Curving(const Attributes&) {}

  void run(Call& call) const override {
    launch(call, curve, call.input<float>(0), call.output<float>(0), call.output<float>(1), kSlip);
  }
};

#define PLANT(Name, Family, slip)                                   \
  struct Name : Family<slip> {                                      \
    explicit Name(const Attributes& given) : Family<slip>(given) {} \
  };

PLANT(Subsample, Subsampling, kNone)
PLANT(WrongForLargeStep, Subsampling, kWrongForLargeStep)
PLANT(FrozenHeight, Subsampling, kFrozenHeight)
PLANT(OddWrite, Subsampling, kOddWrite)
PLANT(Quantise, Quantising, kNone)
PLANT(Truncates, Quantising, kTruncates)
PLANT(Curve, Curving, kNone)
PLANT(Overflows, Curving, kOverflows)
PLANT(CoarseNearZero, Curving, kCoarseNearZero)
