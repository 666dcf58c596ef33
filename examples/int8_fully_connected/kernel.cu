#include "boxforge/kernel.cuh"

using namespace boxforge;

struct Quantisation {
  int32_t input_zero, weight_zero, output_zero, low, high;
};

struct Layer {
  const int8_t *x, *weights;
  const int32_t *bias, *multiplier, *shift;
  int8_t* y;
  int64_t channels;
  int32_t depth;
  Quantisation q;
};

// The sum with its bias is below 2^32 and the multiplier at most 2^31, so the product fits.
__device__ int8_t requantise(const Layer& layer, int64_t channel, int32_t sum) {
  const int64_t product = (int64_t(sum) + layer.bias[channel]) * layer.multiplier[channel];
  const int32_t dropped_bits = 31 - min(max(layer.shift[channel], -31), 30);
  const int64_t halves = (product < 0 ? -product : product) >> (dropped_bits - 1);
  const int64_t rounded = (halves + 1) >> 1;
  const int64_t value = (product < 0 ? -rounded : rounded) + layer.q.output_zero;
  return int8_t(value < layer.q.low ? layer.q.low : value > layer.q.high ? layer.q.high : value);
}

__global__ void multiply_bytes(Tiling tiling, Layer layer) {
  for (int64_t i : Elements(tiling)) {
    const int64_t row = i / layer.channels, channel = i % layer.channels;
    const int8_t *x = layer.x + row * layer.depth, *w = layer.weights + channel * layer.depth;
    int32_t sum = 0;
    for (int32_t k = 0; k < layer.depth; ++k) {
      sum += (x[k] - layer.q.input_zero) * (w[k] - layer.q.weight_zero);
    }
    layer.y[i] = requantise(layer, channel, sum);
  }
}

// Only for the fast kernel: its tensors are aligned, and its rows are whole words.
__device__ const int32_t* words_of(const int8_t* matrix, int64_t row, int32_t depth) {
  return reinterpret_cast<const int32_t*>(matrix + row * depth);
}

// The first sums are those of the rows of x, and the rest those of the weights.
__global__ void sum_rows(Tiling tiling, Layer layer, int64_t rows, int32_t* sums) {
  for (int64_t i : Elements(tiling)) {
    const int32_t* words = i < rows ? words_of(layer.x, i, layer.depth)
                                    : words_of(layer.weights, i - rows, layer.depth);
    int32_t sum = 0;
    for (int32_t k = 0; k < layer.depth / 4; ++k) sum = __dp4a(words[k], 0x01010101, sum);
    sums[i] = sum;
  }
}

// A byte less its zero point needs 9 bits, so dp4a takes the raw bytes and the sums mend the rest:
// sum (x - a)(w - b) = sum x w - b sum x - a (sum w - K b).
__global__ void multiply_words(Tiling tiling, Layer layer, int64_t rows, const int32_t* sums) {
  const int32_t a = layer.q.input_zero, b = layer.q.weight_zero;
  for (int64_t i : Elements(tiling)) {
    const int64_t row = i / layer.channels, channel = i % layer.channels;
    const int32_t* x = words_of(layer.x, row, layer.depth);
    const int32_t* w = words_of(layer.weights, channel, layer.depth);
    int32_t sum = 0;
    for (int32_t k = 0; k < layer.depth / 4; ++k) sum = __dp4a(x[k], w[k], sum);
    sum = sum - b * sums[row] - a * (sums[rows + channel] - layer.depth * b);
    layer.y[i] = requantise(layer, channel, sum);
  }
}

struct Int8FullyConnected : Kernel {
  const Quantisation q;

  explicit Int8FullyConnected(const Attributes& given)
      : q{given.integer("input_zero"), given.integer("weight_zero"), given.integer("output_zero"),
          given.integer("low"), given.integer("high")} {}

  void prepare(Plan& plan) const override {
    const int64_t sums = plan.input(0).size_before(-1) + plan.input(1).dim(0);
    // Whichever kernel runs: scratch must not shrink when the depth grows from 4 to 5.
    plan.scratch<int32_t>("sums", sums);
    if (plan.choose_fast("dp4a", plan.input(0).dim(-1) % 4 == 0)) plan.tile(sums, 128, 1);
    plan.tile(plan.output(0).size(), 128, 1);
  }

  void run(Call& call) const override {
    const TensorShape weights = call.plan().input(1);
    const Layer layer{call.input<int8_t>(0),  call.input<int8_t>(1),   call.input<int32_t>(2),
                      call.input<int32_t>(3), call.input<int32_t>(4),  call.output<int8_t>(0),
                      weights.dim(0),         int32_t(weights.dim(1)), q};
    if (!call.is_fast()) return launch(call, multiply_bytes, layer);
    const int64_t rows = call.plan().input(0).size_before(-1);
    int32_t* sums = call.scratch<int32_t>("sums");
    launch(call, sum_rows, layer, rows, sums);
    launch(call, multiply_words, layer, rows, sums);
  }
};
