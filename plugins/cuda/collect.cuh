// The first kernel: reads each class value at most once, and lists the candidates that pass. The
// list's order depends on timing; the keys alone decide the result. The grid is tiles by images.
#pragma once

#include "boxforge/nms.hpp"
#include "cuda/warp.cuh"

namespace boxforge {

// A block takes a tile of one level's anchors, and splits each anchor's classes between threads.
constexpr int kTileAnchors = 64, kClassSlices = 4, kCollectThreads = kTileAnchors * kClassSlices;
// Blocks for each multiprocessor. Left to itself, ptxas spills to fit eight on sm_90.
constexpr int kCollectBlocks = 4;

BF_INLINE int tiles_of(const Merits::Level& level) {
  return (level.anchors.count + kTileAnchors - 1) / kTileAnchors;
}

// A thread's anchor, that anchor's place in the tile, and which of its classes the thread reads.
struct Share {
  const Map& classes;
  int column, slice, anchor;
  Spot spot;
  Gate gate;  // Closed where the tile has no such anchor.
};

__device__ __forceinline__ Share own_share(const Merits& merits, float merit_floor) {
  const int thread = int(threadIdx.x);
  int tile = int(blockIdx.x), index = 0;
  while (tile >= tiles_of(merits.levels[index])) tile -= tiles_of(merits.levels[index++]);
  const Merits::Level& level = merits.levels[index];

  // Neighbouring threads read neighbouring memory: cells of a plane, or classes of a cell.
  const bool planar = level.classes.cell_step == 1;
  const int column = planar ? thread % kTileAnchors : thread / kClassSlices;
  const int slice = planar ? thread / kTileAnchors : thread % kClassSlices;
  const int in_level = tile * kTileAnchors + column, anchor = level.anchors.first + in_level;
  const Spot spot = level.anchors.spot_of(anchor);
  Gate gate = {merit_floor, 1};
  if (in_level >= level.anchors.count) {
    gate.floor = INFINITY;
  } else if (merits.has_objectness) {
    gate = Merits::gate_for(level.objectness.read(int(blockIdx.y), spot),
                            merits.least_product(merit_floor));
  }
  return {level.classes, column, slice, anchor, spot, gate};
}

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
__device__ __forceinline__ void scan_classes(const Share& share, int classes, Visit visit) {
  constexpr int kPackSize = sizeof(Pack) / sizeof(Element);
  const Map& map = share.classes;
  const Element* values = map.at<Element>(int(blockIdx.y), share.spot);
  const bool packed = map.channel_step == 1 && map.cell_step % kPackSize == 0 &&
                      reinterpret_cast<uintptr_t>(map.values.data) % alignof(Pack) == 0;
  if (!packed) {
#pragma unroll 4
    for (int label = share.slice; label < classes; label += kClassSlices) {
      visit(to_float(values[int64_t(label) * map.channel_step]), label);
    }
    return;
  }
  // A cell's channels are whole packs, so those around the classes can be loaded and ignored.
  const int lead = map.stored_channel(share.spot.slot, 0) % kPackSize;
  for (int first = share.slice * kPackSize - lead; first < classes;
       first += kClassSlices * kPackSize) {
    const Pack pack = *reinterpret_cast<const Pack*>(values + first);
#pragma unroll
    for (int index = 0; index < kPackSize; ++index) {
      const int label = first + index;
      if (unsigned(label) < unsigned(classes)) visit(pack.get(index, Element{}), label);
    }
  }
}

// Calls `visit(value, label)` for this thread's share, in the order of the labels.
template <class Visit>
__device__ __forceinline__ void scan_share(const Share& share, int classes, Visit visit) {
  if (!share.gate.is_open()) return;
  if (share.classes.values.is_half) {
    scan_classes<Half>(share, classes, visit);
  } else {
    scan_classes<float>(share, classes, visit);
  }
}

struct CollectStorage {
  Key best[kClassSlices][kTileAnchors];
  float objectness[kTileAnchors];
};

__global__ void __launch_bounds__(kCollectThreads, kCollectBlocks)
    collect_best_class(const __grid_constant__ NmsCall call) {
  const Merits& merits = call.merits;
  const float floor = call.rules.merit_floor(merits), highest = merits.highest();
  const Share share = own_share(merits, floor);
  float best = share.gate.floor;
  int best_label = -1;
  // NaN never wins, and a tie stays with the earlier class.
  scan_share(share, merits.class_count, [&](float value, int label) {
    if (value > best && value <= highest) best = value, best_label = label;
  });
  CollectStorage& shared = block_shared<CollectStorage>();
  shared.best[share.slice][share.column] =
      best_label < 0 ? 0 : merits.key_for(best, share.anchor, best_label);
  if (share.slice == 0) shared.objectness[share.column] = share.gate.objectness;
  __syncthreads();

  if (threadIdx.x >= kTileAnchors) return;
  Key key = 0;
  for (int slice = 0; slice < kClassSlices; ++slice) {
    if (shared.best[slice][threadIdx.x] > key) key = shared.best[slice][threadIdx.x];
  }
  if (key != 0 && merits.has_objectness) {
    const float merit = merits.weighed(merit_of(key), shared.objectness[threadIdx.x]);
    key = merit > floor ? make_key(merit, index_of(key)) : 0;
  }
  const int image = int(blockIdx.y), slot = reserve_slot(&call.scratch.counts[image], key != 0);
  if (key != 0) call.scratch.keys_of(image)[slot] = key;
}

__global__ void __launch_bounds__(kCollectThreads, kCollectBlocks)
    collect_every_class(const __grid_constant__ NmsCall call) {
  const Merits& merits = call.merits;
  const int image = int(blockIdx.y);
  const float floor = call.rules.merit_floor(merits), highest = merits.highest();
  const Share share = own_share(merits, floor);
  scan_share(share, merits.class_count, [&](float value, int label) {
    if (!(value > share.gate.floor && value <= highest)) return;
    const float merit =
        merits.has_objectness ? merits.weighed(value, share.gate.objectness) : value;
    if (!(merit > floor)) return;
    // The compiler joins a warp's additions into one.
    const int slot = atomicAdd(&call.scratch.counts[image], 1);
    call.scratch.keys_of(image)[slot] = merits.key_for(merit, share.anchor, label);
  });
}

}  // namespace boxforge
