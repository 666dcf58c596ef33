// Rotated IoU and its gradient in CUDA: one kernel a call, with no workspace and no atomics.
#include <algorithm>

#include "boxforge/gradient.hpp"
#include "core/kernels.hpp"
#include "cuda/device.cuh"
#include "cuda/warp.cuh"

namespace boxforge {

constexpr int kPairThreads = 128, kFewestTileRows = 4, kMostTileRows = 32;
// A tile has as many rows as leave each multiprocessor this many blocks.
constexpr int kTilesPerMultiprocessor = 8;

BF_INLINE unsigned blocks_for(int64_t items, int per_block) {
  return unsigned((items + per_block - 1) / per_block);
}

__device__ __forceinline__ int64_t global_thread() {
  return int64_t(blockIdx.x) * kPairThreads + threadIdx.x;
}

struct MatrixCall : IouCall {
  int tile_rows;
};

struct TileStorage {
  alignas(16) Bounds cores[kMostTileRows];
  Rectangle rows[kMostTileRows];
};

// A block takes a tile of rows. Each thread keeps one column in registers, so stores coalesce. The
// cheap test runs first for all rows, so that a warp pays for the exact one only as often as its
// busiest lane needs it.
template <class Measure>
__global__ void __launch_bounds__(kPairThreads)
    pairwise_iou(const __grid_constant__ MatrixCall call) {
  const RotatedBoxes &a = call.pairs.a, &b = call.pairs.b;
  const unsigned across = divide_up(b.count, kPairThreads),
                 down = divide_up(a.count, call.tile_rows);
  const int64_t image = blockIdx.x / across / down;
  const int thread = int(threadIdx.x), first_row = int(blockIdx.x / across % down) * call.tile_rows;
  const int rows = lesser(call.tile_rows, a.count - first_row);
  const int first_column = int(blockIdx.x % across) * kPairThreads,
            columns = b.count - first_column;
  const float spread = Measure::spread(0);

  const Rectangle own = b.rectangle(image * b.count + first_column + lesser(thread, columns - 1));
  TileStorage& shared = block_shared<TileStorage>();
  if (thread < rows) {
    const Rectangle row = a.rectangle(image * a.count + first_row + thread);
    shared.rows[thread] = row;
    shared.cores[thread] = Measure::core(row, spread);
  }
  __syncthreads();

  if (thread >= columns) return;
  const Bounds core = Measure::core(own, spread);
  float* out = call.overlaps + (image * a.count + first_row) * b.count + first_column + thread;
  unsigned near = 0;
#pragma unroll 4
  for (int row = 0; row < rows; ++row) {
    if (meet(shared.cores[row], core)) {
      near |= 1u << row;
    } else {
      out[int64_t(row) * b.count] = 0;
    }
  }
  for (; near != 0; near &= near - 1) {
    const int row = lowest_bit(near);
    out[int64_t(row) * b.count] = Measure::between(shared.rows[row], own);
  }
}

template <class Measure>
__global__ void __launch_bounds__(kPairThreads) aligned_iou(const __grid_constant__ IouCall call) {
  const BoxPairs& pairs = call.pairs;
  const int64_t row = global_thread();
  if (row >= int64_t(pairs.batch) * pairs.a.count) return;
  call.overlaps[row] = Measure::between(pairs.a.rectangle(row), pairs.b.rectangle(row));
}

// `kLanes` lanes take one box, first those of `a` and then those of `b`, and split its partners.
// Their sum has a fixed order, so the result is the same on every run.
template <int kLanes>
__global__ void __launch_bounds__(kPairThreads)
    iou_gradient(const __grid_constant__ IouGradientCall call) {
  constexpr bool kAligned = kLanes == 1;
  const BoxPairs& pairs = call.pairs;
  const int64_t rows_of_a = int64_t(pairs.batch) * pairs.a.count, box = global_thread() / kLanes;
  const bool is_a = box < rows_of_a;
  const RotatedBoxes &own = is_a ? pairs.a : pairs.b, &other = is_a ? pairs.b : pairs.a;
  const int64_t row = is_a ? box : box - rows_of_a;
  if (row >= int64_t(pairs.batch) * own.count) return;

  const Rectangle shape = own.rectangle(row);
  Box total = {};
  if (kAligned) {
    add_iou_gradient(shape, other.rectangle(row), call.upstream[row], total);
  } else {
    const Bounds core = RotatedIou::core(shape, RotatedIou::spread(0));
    const int64_t image = int(row) / own.count;
    const int index = int(row) % own.count;
    for (int partner = lane_index(); partner < other.count; partner += kLanes) {
      const Rectangle partner_shape = other.rectangle(image * other.count + partner);
      if (!meet(core, RotatedIou::core(partner_shape, RotatedIou::spread(0)))) continue;
      const int64_t pair =
          is_a ? pairs.index_of(image, index, partner) : pairs.index_of(image, partner, index);
      add_iou_gradient(shape, partner_shape, call.upstream[pair], total);
    }
#pragma unroll
    for (float& value : total.values) value = sum_of_lanes<kLanes>(value);
  }
  if (threadIdx.x % kLanes == 0) own.write_gradient(row, total, is_a ? call.by_a : call.by_b);
}

void launch_iou(const IouCall& call, void* opaque_stream) {
  const auto stream = static_cast<cudaStream_t>(opaque_stream);
  const BoxPairs& pairs = call.pairs;
  with_rotated_measure(call.overlap, [&](auto measure) {
    using Measure = decltype(measure);
    if (pairs.aligned) {
      const unsigned blocks = blocks_for(int64_t(pairs.batch) * pairs.a.count, kPairThreads);
      return launch(aligned_iou<Measure>, blocks, kPairThreads, stream, call);
    }
    const int64_t strips = int64_t(pairs.batch) * divide_up(pairs.b.count, kPairThreads);
    const int64_t rows =
        strips * pairs.a.count / (multiprocessor_count() * kTilesPerMultiprocessor);
    const int tile_rows = int(std::clamp<int64_t>(rows + 1, kFewestTileRows, kMostTileRows));
    launch(pairwise_iou<Measure>, unsigned(strips * divide_up(pairs.a.count, tile_rows)),
           kPairThreads, stream, MatrixCall{call, tile_rows});
  });
}

void launch_iou_gradient(const IouGradientCall& call, void* stream) {
  const BoxPairs& pairs = call.pairs;
  const int64_t boxes = int64_t(pairs.batch) * (pairs.a.count + pairs.b.count);
  const unsigned blocks = blocks_for(boxes * (pairs.aligned ? 1 : kWarp), kPairThreads);
  launch(pairs.aligned ? iou_gradient<1> : iou_gradient<kWarp>, blocks, kPairThreads,
         static_cast<cudaStream_t>(stream), call);
}

}  // namespace boxforge
