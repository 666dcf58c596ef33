// How a block reads the class values of a tile of anchors: each once, in loads as wide as the
// layout allows, with many in flight. The first use of a value waits for memory, so loads come in
// batches.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "boxforge/candidates.hpp"
#include "cuda/warp.cuh"

namespace boxforge {

constexpr int kTileThreads = 256;

// What one load brings: a class of four cells, 16 bytes of one cell's classes, or one value.
enum class Loads { kFourCells, kClassPack, kSingle };

constexpr int kLargestTile = 128;
BF_INLINE constexpr int tile_size(Loads loads) {
  return loads == Loads::kFourCells ? kLargestTile : kLargestTile / 2;
}

inline Loads widest_loads(const Merits::Level& level) {
  const Map& map = level.classes;
  const int per_pack = map.values.is_half ? 8 : 4;
  if (reinterpret_cast<uintptr_t>(map.values.data) % 16 != 0) return Loads::kSingle;
  if (map.cell_step == 1 && level.anchors.cells % 4 == 0) return Loads::kFourCells;
  const bool packed = map.channel_step == 1 && map.cell_step % per_pack == 0;
  return packed ? Loads::kClassPack : Loads::kSingle;
}

// Neighbouring values, held as words so that they stay in registers.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) Pack {
  using Word = std::conditional_t<sizeof(Element) * kCount == 2, uint16_t, uint32_t>;
  static constexpr bool kIsHalf = sizeof(Element) == 2;
  static constexpr int kWords = sizeof(Element) * kCount / sizeof(Word);

  static __device__ __forceinline__ Pack not_numbers() {
    Pack pack;
#pragma unroll
    for (Word& word : pack.words) word = Word(0x7fff7fff);
    return pack;
  }

  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (kIsHalf) return to_float(Half{uint16_t(words[index / 2] >> (index % 2 * 16))});
    return bit_cast<float>(uint32_t(words[index]));
  }

  // Each value becomes the greater of the two. NaN loses.
  __device__ __forceinline__ void raise_to(const Pack& other) {
#pragma unroll
    for (int index = 0; index < kWords; ++index) {
      const uint32_t own = words[index], theirs = other.words[index];
      words[index] = Word(
          kIsHalf ? bit_cast<uint32_t>(__hmax2(bit_cast<__half2>(own), bit_cast<__half2>(theirs)))
                  : bit_cast<uint32_t>(fmaxf(bit_cast<float>(own), bit_cast<float>(theirs))));
    }
  }

  Word words[kWords];
};

// A thread's share of a tile: `kCells` anchors from `column` on, and a slice of their classes.
template <class Element, Loads kLoads>
class Share {
  static constexpr int kLabelsPerLoad = kLoads == Loads::kClassPack ? 16 / sizeof(Element) : 1;

 public:
  static constexpr int kCells = kLoads == Loads::kFourCells ? 4 : 1;

  __device__ __forceinline__ Share(const Merits::Level& level, int first_anchor, int classes)
      : classes_(classes), channel_step_(level.classes.channel_step) {
    // Neighbouring threads read neighbouring memory: cells of a plane, or classes of a cell.
    const Map& map = level.classes;
    const bool planar = kLoads == Loads::kFourCells || map.cell_step == 1;
    const int slice = int(planar ? threadIdx.x / kColumns : threadIdx.x % kSlices);
    column = int(planar ? threadIdx.x % kColumns : threadIdx.x / kSlices) * kCells;
    const int last = level.anchors.first + level.anchors.count - kCells;
    const Spot spot = level.anchors.spot_of(lesser(first_anchor + column, last));
    values_ = map.at<Element>(int(blockIdx.y), spot);
    // A cell's channels are whole packs, so those around the classes can be loaded and ignored.
    first_label_ = slice * kLabelsPerLoad - map.stored_channel(spot.slot, 0) % kLabelsPerLoad;
  }

  // The same in every thread.
  __device__ __forceinline__ int batches() const {
    return (classes_ + kLabelsPerLoad - 2) / kLabelsPerBatch + 1;
  }

  // A batch has at most 64 values. Their labels do not fall.
  __device__ __forceinline__ int label_of(int batch, int index) const {
    return first_label_ + batch * kLabelsPerBatch + index / kPerLoad * kLabelsPerRound +
           index % kLabelsPerLoad;
  }

  static __device__ __forceinline__ int cell_of(int index) { return index % kCells; }

  __device__ __forceinline__ float read(int batch, int index) const {
    return to_float(address_of(label_of(batch, index))[cell_of(index)]);
  }

  // Calls `visit(value, index)` for a batch's values of each cell at which any may exceed its
  // floor. Few do, and their peak takes a fraction of the instructions. Values past the last class
  // are NaN.
  template <class Visit>
  __device__ __forceinline__ void scan(int batch, const float (&floors)[kCells],
                                       Visit visit) const {
    const int left = classes_ - label_of(batch, 0);
    if (left <= 0) return;
    const Element* address = address_of(label_of(batch, 0));
    const int64_t step = address_of(kLabelsPerRound) - values_;
    Loaded loaded[kInFlight];
#pragma unroll
    for (int load = 0; load < kInFlight; ++load, address += step) {
      loaded[load] = Loaded::not_numbers();
      if (load * kLabelsPerRound < left) loaded[load] = *reinterpret_cast<const Loaded*>(address);
    }
    Loaded peaks = loaded[0];
#pragma unroll
    for (int load = 1; load < kInFlight; ++load) peaks.raise_to(loaded[load]);
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      bool may_pass = false;
#pragma unroll
      for (int index = cell; index < kPerLoad; index += kCells)
        may_pass |= peaks[index] > floors[cell];
      if (!may_pass) continue;
#pragma unroll
      for (int index = cell; index < kInFlight * kPerLoad; index += kCells) {
        if (kLabelsPerLoad == 1 || unsigned(label_of(batch, index)) < unsigned(classes_)) {
          visit(loaded[index / kPerLoad][index % kPerLoad], index);
        }
      }
    }
  }

  int column;

 private:
  static constexpr int kPerLoad = kCells * kLabelsPerLoad;
  using Loaded = Pack<Element, kPerLoad>;
  static constexpr int kColumns = tile_size(kLoads) / kCells, kSlices = kTileThreads / kColumns;
  static constexpr int kInFlight = sizeof(Loaded) == 16 ? 5 : 10;
  static constexpr int kLabelsPerRound = kSlices * kLabelsPerLoad;
  static constexpr int kLabelsPerBatch = kInFlight * kLabelsPerRound;

  __device__ __forceinline__ const Element* address_of(int label) const {
    return values_ + (kLoads == Loads::kClassPack ? label : int64_t(label) * channel_step_);
  }

  const Element* values_;
  int first_label_, classes_, channel_step_;
};

// Calls `use(share)` with this thread's share of the tile that starts at `first_anchor`.
template <class Use>
__device__ __forceinline__ void with_share(const Merits::Level& level, Loads loads,
                                           int first_anchor, int classes, Use use) {
  const auto with_elements = [&](auto element) {
    using Element = decltype(element);
    if (loads == Loads::kFourCells) {
      use(Share<Element, Loads::kFourCells>(level, first_anchor, classes));
    } else if (loads == Loads::kClassPack) {
      use(Share<Element, Loads::kClassPack>(level, first_anchor, classes));
    } else {
      use(Share<Element, Loads::kSingle>(level, first_anchor, classes));
    }
  };
  level.classes.values.is_half ? with_elements(Half{}) : with_elements(float{});
}

}  // namespace boxforge
