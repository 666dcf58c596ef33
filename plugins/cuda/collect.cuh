// Lists the candidates that pass. The list's order depends on timing; the keys
// alone decide the result. The grid is tiles by images.
#pragma once

#include "boxforge/nms.hpp"
#include "cuda/chain.cuh"
#include "cuda/class_values.cuh"

namespace boxforge {

// Blocks for each multiprocessor. Left to itself, ptxas spills to fit more.
constexpr int kCollectBlocks = 4;

struct CollectCall {
  CollectCall(const NmsCall& call, int multiprocessors)
      : rules(call.rules), scratch(call.scratch), merits(call.merits) {
    for (int level = 0; level < kMaxLevels; ++level) {
      first_tiles[level] = tiles;
      if (level >= merits.level_count) continue;
      readings[level] = reading_of(merits, merits.levels[level], multiprocessors);
      tiles += divide_up(merits.levels[level].anchors.count, readings[level].tile_size());
    }
  }

  int tiles = 0, first_tiles[kMaxLevels];
  Reading readings[kMaxLevels] = {};
  NmsRules rules;
  NmsScratch scratch;
  Merits merits;
};

struct CollectStorage {
  Key best[kLargestTile];
  // Closed where the tile has no such anchor.
  Gate gates[kLargestTile];
};

struct Tile {
  const Merits::Level& level;
  Reading reading;
  int first_anchor;
};

// Objectness is read first, so that the classes of a hopeless anchor are not.
__device__ __forceinline__ Tile open_tile(const CollectCall& call, float merit_floor,
                                          CollectStorage& shared) {
  const Merits& merits = call.merits;
  const int block = int(blockIdx.x);
  int index = 0;
#pragma unroll
  for (int later = 1; later < kMaxLevels; ++later) index += block >= call.first_tiles[later];
  const Merits::Level& level = merits.levels[index];
  const int size = call.readings[index].tile_size(),
            first = (block - call.first_tiles[index]) * size;
#pragma unroll 1
  for (int column = int(threadIdx.x); column < size; column += kTileThreads) {
    Gate gate = {merit_floor, 1};
    if (first + column >= level.anchors.count) {
      gate.floor = INFINITY;
    } else if (merits.has_objectness) {
      const Spot spot = level.anchors.spot_of(level.anchors.first + first + column);
      gate = Merits::gate_for(level.objectness.read(int(blockIdx.y), spot),
                              merits.least_product(merit_floor));
    }
    shared.gates[column] = gate;
    shared.best[column] = 0;
  }
  __syncthreads();
  return {level, call.readings[index], level.anchors.first + first};
}

// Whether any of them is open.
template <int kCells>
__device__ __forceinline__ bool read_floors(const Gate* gates, float (&floors)[kCells]) {
  bool is_open = false;
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    floors[cell] = gates[cell].floor;
    is_open |= gates[cell].is_open();
  }
  return is_open;
}

__global__ void __launch_bounds__(kTileThreads, kCollectBlocks)
    collect_best_class(const __grid_constant__ CollectCall call) {
  let_next_kernel_start();
  const Merits& merits = call.merits;
  const float floor = call.rules.merit_floor(merits), highest = merits.highest();
  CollectStorage& shared = block_shared<CollectStorage>();
  const Tile tile = open_tile(call, floor, shared);
  with_share(tile.level, tile.reading, tile.first_anchor, merits.class_count, [&](auto share) {
    constexpr int kCells = decltype(share)::kCells;
    float best[kCells];
    int labels[kCells] = {};
    if (share.is_empty() || !read_floors(shared.gates + share.column, best)) return;
    for (int batch = 0; batch < share.batches(); ++batch) {
      // NaN never wins, and a tie stays with the earlier class.
      share.scan(batch, best, [&](float value, int index) {
        const int cell = share.cell_of(index);
        if (value > best[cell] && value <= highest) {
          best[cell] = value, labels[cell] = share.label_of(batch, index);
        }
      });
    }
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      const int column = share.column + cell;
      if (!(best[cell] > shared.gates[column].floor)) continue;
      atomicMax(&shared.best[column],
                merits.key_for(best[cell], tile.first_anchor + column, labels[cell]));
    }
  });
  __syncthreads();

  wait_for_previous_kernel();
  const int image = int(blockIdx.y);
#pragma unroll 1
  for (int column = int(threadIdx.x); column < tile.reading.tile_size(); column += kTileThreads) {
    Key key = shared.best[column];
    if (key != 0 && merits.has_objectness) {
      const float merit = merits.weighed(merit_of(key), shared.gates[column].objectness);
      key = merit > floor ? make_key(merit, index_of(key)) : 0;
    }
    const int slot = reserve_slot(&call.scratch.counts[image], key != 0);
    if (key != 0) call.scratch.keys_of(image)[slot] = key;
  }
}

__global__ void __launch_bounds__(kTileThreads, kCollectBlocks)
    collect_every_class(const __grid_constant__ CollectCall call) {
  let_next_kernel_start();
  const Merits& merits = call.merits;
  const int image = int(blockIdx.y);
  const float floor = call.rules.merit_floor(merits), highest = merits.highest();
  CollectStorage& shared = block_shared<CollectStorage>();
  const Tile tile = open_tile(call, floor, shared);
  with_share(tile.level, tile.reading, tile.first_anchor, merits.class_count, [&](auto share) {
    float floors[decltype(share)::kCells];
    const bool is_open = read_floors(shared.gates + share.column, floors);
    for (int batch = 0; batch < share.batches(); ++batch) {
      unsigned long long passing = 0;
      if (is_open) {
        share.scan(batch, floors, [&](float value, int index) {
          if (value > floors[share.cell_of(index)] && value <= highest) passing |= 1ull << index;
        });
      }
      const auto merit_at = [&](int index) {
        const float value = share.read(batch, index);
        const Gate& gate = shared.gates[share.column + share.cell_of(index)];
        return merits.has_objectness ? merits.weighed(value, gate.objectness) : value;
      };
      for (auto left = merits.has_objectness ? passing : 0; left != 0; left &= left - 1) {
        if (!(merit_at(lowest_bit(left)) > floor)) passing ^= 1ull << lowest_bit(left);
      }
      wait_for_previous_kernel();
      unsigned writers = __ballot_sync(kAllLanes, passing != 0);
      if (writers == 0) continue;
      const int total = warp_sum(__popcll(passing));
      Key* keys = call.scratch.keys_of(image) + reserve_slots(&call.scratch.counts[image], total);
      for (; writers != 0; writers = __ballot_sync(kAllLanes, passing != 0)) {
        if (passing != 0) {
          const int index = lowest_bit(passing);
          const int anchor = tile.first_anchor + share.column + share.cell_of(index);
          keys[count_below(writers, lane_index())] =
              merits.key_for(merit_at(index), anchor, share.label_of(batch, index));
          passing &= passing - 1;
        }
        keys += __popc(writers);
      }
    }
  });
}

}  // namespace boxforge
