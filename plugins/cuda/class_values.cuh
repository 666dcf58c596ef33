// How a block reads the class values of a tile of anchors: each once, in loads as wide as the
// layout allows, with many in flight. The first use of a value waits for memory, so loads come in
// batches.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "boxforge/candidates.hpp"
#include "cuda/warp.cuh"

namespace boxforge {

constexpr int kTileThreadBits = 8, kTileThreads = 1 << kTileThreadBits;

// What one load brings: a class of four cells, 16 bytes of one cell's classes, or one value.
enum class Loads { kFourCells, kClassPack, kSingle };

constexpr int kLargestTile = 512;

BF_INLINE constexpr int cells_per_load(Loads loads) { return loads == Loads::kFourCells ? 4 : 1; }
BF_INLINE constexpr int labels_per_load(Loads loads, bool is_half) {
  return loads != Loads::kClassPack ? 1 : is_half ? 8 : 4;
}
// As many as fit 20 registers.
BF_INLINE constexpr int loads_in_flight(Loads loads, bool is_half) {
  return loads == Loads::kClassPack || (loads == Loads::kFourCells && !is_half) ? 5 : 10;
}

// How a level is read. The threads of a tile split each anchor's classes into 2^slice_bits slices.
struct Reading {
  BF_INLINE int tile_size() const { return cells_per_load(loads) * kTileThreads >> slice_bits; }

  Loads loads;
  int slice_bits;
};

inline Loads widest_loads(const Merits::Level& level) {
  const Map& map = level.classes;
  if (reinterpret_cast<uintptr_t>(map.values.data) % 16 != 0) return Loads::kSingle;
  if (map.cell_step == 1 && level.anchors.cells % 4 == 0) return Loads::kFourCells;
  const int per_pack = labels_per_load(Loads::kClassPack, map.values.is_half);
  return map.channel_step == 1 && map.cell_step % per_pack == 0 ? Loads::kClassPack
                                                                : Loads::kSingle;
}

// The fewest slices that read the classes in one batch and give every multiprocessor a tile.
inline Reading reading_of(const Merits& merits, const Merits::Level& level, int multiprocessors) {
  const Loads loads = widest_loads(level);
  const bool is_half = level.classes.values.is_half;
  const int per_slice = loads_in_flight(loads, is_half) * labels_per_load(loads, is_half);
  Reading reading = {loads, 0};
  while (reading.slice_bits < (loads == Loads::kFourCells ? 3 : 2) &&
         (reading.tile_size() > kLargestTile ||
          per_slice << reading.slice_bits < merits.class_count ||
          merits.anchors / reading.tile_size() < multiprocessors)) {
    ++reading.slice_bits;
  }
  return reading;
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
  static constexpr bool kIsHalf = sizeof(Element) == 2;
  static constexpr int kLabelsPerLoad = labels_per_load(kLoads, kIsHalf);

 public:
  static constexpr int kCells = cells_per_load(kLoads);

  __device__ __forceinline__ Share(const Merits::Level& level, int slice_bits, int first_anchor,
                                   int classes)
      : slice_bits_(slice_bits), classes_(classes), channel_step_(level.classes.channel_step) {
    // Neighbouring threads read neighbouring memory: cells of a plane, or classes of a cell.
    const Map& map = level.classes;
    const bool planar = kLoads == Loads::kFourCells || map.cell_step == 1;
    const int fast_bits = planar ? kTileThreadBits - slice_bits : slice_bits;
    const int fast = int(threadIdx.x & ((1u << fast_bits) - 1)),
              slow = int(threadIdx.x >> fast_bits);
    const int slice = planar ? slow : fast;
    column = (planar ? fast : slow) * kCells;
    const int last = level.anchors.first + level.anchors.count - kCells;
    const Spot spot = level.anchors.spot_of(lesser(first_anchor + column, last));
    values_ = map.at<Element>(int(blockIdx.y), spot);
    // A cell's channels are whole packs, so those around the classes can be loaded and ignored.
    first_label_ = slice * kSliceStep - map.stored_channel(spot.slot, 0) % kLabelsPerLoad;
  }

  __device__ __forceinline__ bool is_empty() const { return first_label_ >= classes_; }

  // The same in every thread.
  __device__ __forceinline__ int batches() const {
    return ((classes_ + kLabelsPerLoad - 2) / kLabelsPerSlice >> slice_bits_) + 1;
  }

  // A batch has at most 64 values. Their labels do not fall.
  __device__ __forceinline__ int label_of(int batch, int index) const {
    return first_label_ + (batch * kLabelsPerSlice << slice_bits_) +
           index / kPerLoad * load_step() + index % kLabelsPerLoad;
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
    const int64_t step = address_of(load_step()) - values_;
    Loaded loaded[kInFlight];
#pragma unroll
    for (int load = 0; load < kInFlight; ++load, address += step) {
      loaded[load] = Loaded::not_numbers();
      if (load * load_step() < left) loaded[load] = *reinterpret_cast<const Loaded*>(address);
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
  static constexpr int kInFlight = loads_in_flight(kLoads, kIsHalf);
  static constexpr int kLabelsPerSlice = kInFlight * kLabelsPerLoad;
  // Slices take packs in turn. Other classes they take in runs, so a few need only a few slices.
  static constexpr bool kTakesTurns = kLoads == Loads::kClassPack;
  static constexpr int kSliceStep = kTakesTurns ? kLabelsPerLoad : kInFlight;

  __device__ __forceinline__ int load_step() const {
    return kTakesTurns ? kLabelsPerLoad << slice_bits_ : 1;
  }

  __device__ __forceinline__ const Element* address_of(int label) const {
    return values_ + (kLoads == Loads::kClassPack ? label : int64_t(label) * channel_step_);
  }

  const Element* values_;
  int first_label_, slice_bits_, classes_, channel_step_;
};

// Calls `use(share)` with this thread's share of the tile that starts at `first_anchor`.
template <class Use>
__device__ __forceinline__ void with_share(const Merits::Level& level, Reading reading,
                                           int first_anchor, int classes, Use use) {
  const auto with_elements = [&](auto element) {
    using Element = decltype(element);
    if (reading.loads == Loads::kFourCells) {
      use(Share<Element, Loads::kFourCells>(level, reading.slice_bits, first_anchor, classes));
    } else if (reading.loads == Loads::kClassPack) {
      use(Share<Element, Loads::kClassPack>(level, reading.slice_bits, first_anchor, classes));
    } else {
      use(Share<Element, Loads::kSingle>(level, reading.slice_bits, first_anchor, classes));
    }
  };
  level.classes.values.is_half ? with_elements(Half{}) : with_elements(float{});
}

}  // namespace boxforge
