// The first kernel: reads each merit once, and lists the candidates that pass. The list's order
// depends on timing; the keys alone decide the result. The grid is tiles by images.
#pragma once

#include "boxforge/nms.hpp"
#include "cuda/warp.cuh"

namespace boxforge {

// A block takes a tile of one level's cells, and splits each cell's classes between threads.
constexpr int kTileCells = 64, kClassSlices = 4, kCollectThreads = kTileCells * kClassSlices;

BF_INLINE int tiles_of(const Merits::Level& level) {
  return (level.cells + kTileCells - 1) / kTileCells;
}

// A thread's cell within the tile, and which of that cell's classes it reads.
struct Share {
  int column, slice;
};

struct alignas(16) Pack {
  uint32_t words[4];

  __device__ __forceinline__ float get(int index, float) const {
    return bit_cast<float>(words[index]);
  }
  __device__ __forceinline__ float get(int index, Half) const {
    return to_float(Half{uint16_t(words[index / 2] >> (index % 2 * 16))});
  }
};

template <class Element, class Visit>
__device__ __forceinline__ void scan_cell(const Map& map, const Element* merits, int classes,
                                          int slice, Visit visit) {
  constexpr int kPackSize = sizeof(Pack) / sizeof(Element);
  const bool packed = map.channel_step == 1 && map.cell_step % kPackSize == 0 &&
                      reinterpret_cast<uintptr_t>(map.values.data) % alignof(Pack) == 0;
  if (!packed) {
#pragma unroll 4
    for (int label = slice; label < classes; label += kClassSlices) {
      visit(to_float(merits[int64_t(label) * map.channel_step]), label);
    }
    return;
  }
  for (int first = slice * kPackSize; first < classes; first += kClassSlices * kPackSize) {
    const Pack pack = *reinterpret_cast<const Pack*>(merits + first);
#pragma unroll
    for (int index = 0; index < kPackSize; ++index) {
      if (first + index < classes) visit(pack.get(index, Element{}), first + index);
    }
  }
}

// Calls `visit(merit, anchor, label)` for this thread's share, in the order of the labels.
template <class Visit>
__device__ __forceinline__ Share scan_share(const Merits& merits, Visit visit) {
  const int image = int(blockIdx.y), thread = int(threadIdx.x);
  int tile = int(blockIdx.x), index = 0;
  while (tile >= tiles_of(merits.levels[index])) tile -= tiles_of(merits.levels[index++]);
  const Merits::Level& level = merits.levels[index];
  const Map& map = level.map;

  // Neighbouring threads read neighbouring memory: cells of a plane, or classes of a cell.
  const Share share = map.cell_step == 1 ? Share{thread % kTileCells, thread / kTileCells}
                                         : Share{thread / kClassSlices, thread % kClassSlices};
  const int cell = tile * kTileCells + share.column;
  if (cell >= level.cells) return share;
  const auto at_anchor = [&](float merit, int label) {
    visit(merit, level.first_anchor + cell, label);
  };
  if (map.values.is_half) {
    scan_cell(map, map.at<Half>(image, 0, cell), merits.class_count, share.slice, at_anchor);
  } else {
    scan_cell(map, map.at<float>(image, 0, cell), merits.class_count, share.slice, at_anchor);
  }
  return share;
}

struct CollectStorage {
  Key best[kClassSlices][kTileCells];
};

__global__ void __launch_bounds__(kCollectThreads)
    collect_best_class(const __grid_constant__ NmsCall call) {
  const float highest = call.merits.highest();
  float best = call.rules.merit_floor(call.merits);
  Origin origin = {0, -1};
  // NaN never wins, and a tie stays with the earlier class.
  const Share share = scan_share(call.merits, [&](float merit, int anchor, int label) {
    if (merit > best && merit <= highest) best = merit, origin = {anchor, label};
  });
  CollectStorage& shared = block_shared<CollectStorage>();
  shared.best[share.slice][share.column] =
      origin.label < 0 ? 0 : call.merits.key_for(best, origin.anchor, origin.label);
  __syncthreads();

  if (threadIdx.x >= kTileCells) return;
  Key key = 0;
  for (int slice = 0; slice < kClassSlices; ++slice) {
    if (shared.best[slice][threadIdx.x] > key) key = shared.best[slice][threadIdx.x];
  }
  const int image = int(blockIdx.y), slot = reserve_slot(&call.scratch.counts[image], key != 0);
  if (key != 0) call.scratch.keys_of(image)[slot] = key;
}

__global__ void __launch_bounds__(kCollectThreads)
    collect_every_class(const __grid_constant__ NmsCall call) {
  const int image = int(blockIdx.y);
  const float floor = call.rules.merit_floor(call.merits), highest = call.merits.highest();
  scan_share(call.merits, [&](float merit, int anchor, int label) {
    if (!(merit > floor && merit <= highest)) return;
    // The compiler joins a warp's additions into one.
    const int slot = atomicAdd(&call.scratch.counts[image], 1);
    call.scratch.keys_of(image)[slot] = call.merits.key_for(merit, anchor, label);
  });
}

}  // namespace boxforge
