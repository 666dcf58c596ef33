// The first kernel: reads each class logit once, and lists the anchors whose best one passes.
#pragma once

#include "core/decode_nms.hpp"
#include "cuda/warp.cuh"

namespace boxforge {

// A block takes a tile of one level's cells, and splits each cell's classes between threads.
constexpr int kTileCells = 64, kClassSlices = 4, kCollectThreads = kTileCells * kClassSlices;

BF_INLINE int tiles_of(const Level& level) { return (level.cells + kTileCells - 1) / kTileCells; }

struct BestClass {
  float logit;
  int label;

  // NaN never wins, and a tie stays with the earlier class.
  __device__ __forceinline__ void offer(float other_logit, int other_label) {
    if (other_logit > logit) *this = {other_logit, other_label};
  }
};

template <class Element>
__device__ __forceinline__ void scan_strided(const Element* logits, int64_t step, int classes,
                                             int slice, BestClass& best) {
#pragma unroll 4
  for (int label = slice; label < classes; label += kClassSlices) {
    best.offer(to_float(logits[label * step]), label);
  }
}

struct alignas(16) HalfPack {
  static constexpr int kSize = 8;
  uint32_t pairs[kSize / 2];
};

__device__ __forceinline__ void scan_packed(const Half* logits, int classes, int slice,
                                            BestClass& best) {
  constexpr int kSize = HalfPack::kSize;
  for (int first = slice * kSize; first < classes; first += kClassSlices * kSize) {
    const HalfPack pack = *reinterpret_cast<const HalfPack*>(logits + first);
#pragma unroll
    for (int index = 0; index < kSize; ++index) {
      const Half logit = {uint16_t(pack.pairs[index / 2] >> (index % 2 * 16))};
      if (first + index < classes) best.offer(to_float(logit), first + index);
    }
  }
}

struct CollectStorage {
  Key best[kClassSlices][kTileCells];
};

// Grid: tiles by images. The list's order depends on timing; the keys alone decide the result.
__global__ void __launch_bounds__(kCollectThreads)
    collect_candidates(const __grid_constant__ DecodeNmsCall call) {
  const DflHead& head = call.head;
  const int image = int(blockIdx.y), thread = int(threadIdx.x);
  int tile = int(blockIdx.x), level_index = 0;
  while (tile >= tiles_of(head.levels[level_index])) tile -= tiles_of(head.levels[level_index++]);
  const Level& level = head.levels[level_index];
  const Map& map = level.classes;

  // Neighbouring threads read neighbouring memory: cells of a plane, or 16-byte packs of a cell.
  const bool packed = map.is_half && map.channel_step == 1 &&
                      map.cell_step % HalfPack::kSize == 0 &&
                      reinterpret_cast<uintptr_t>(map.data) % alignof(HalfPack) == 0;
  const int column = packed ? thread / kClassSlices : thread % kTileCells;
  const int slice = packed ? thread % kClassSlices : thread / kTileCells;
  const int cell = tile * kTileCells + column;

  BestClass best = {call.rules.logit_threshold, -1};
  if (cell < level.cells) {
    if (packed) {
      scan_packed(map.at<Half>(image, 0, cell), head.class_count, slice, best);
    } else if (map.is_half) {
      scan_strided(map.at<Half>(image, 0, cell), map.channel_step, head.class_count, slice, best);
    } else {
      scan_strided(map.at<float>(image, 0, cell), map.channel_step, head.class_count, slice, best);
    }
  }
  CollectStorage& shared = block_shared<CollectStorage>();
  shared.best[slice][column] =
      best.label < 0 ? 0 : head.key_for(best.logit, level.first_anchor + cell, best.label);
  __syncthreads();

  if (thread >= kTileCells) return;
  Key key = 0;
  for (int other = 0; other < kClassSlices; ++other) {
    if (shared.best[other][thread] > key) key = shared.best[other][thread];
  }
  const int slot = reserve_slot(&call.scratch.counts[image], key != 0);
  if (key != 0) call.scratch.keys_of(image)[slot] = key;
}

}  // namespace boxforge
