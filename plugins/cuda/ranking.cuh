// What the wide kernels leave for the last one: each image's best candidates, by rank.
#pragma once

#include <cuda_fp16.h>

#include "cuda/decode.cuh"

namespace boxforge {

// A rank fits 16 bits, even a word later.
constexpr int kDeepestRanking = (1 << 16) - 256;

// A candidate's rivals are the better candidates that overlap it. Those in its own word of 32 ranks
// are a set of bits. The others are listed, each as its rank + 32, so that 0 can be none.
struct alignas(16) Rivals {
  static constexpr int kFirst = 5, kPerVector = 8, kMoreVectors = 3;
  static constexpr int kMost = kFirst + kMoreVectors * kPerVector;

  unsigned near;
  // Its low half counts the listed ones, and above kMost says that there are more than were listed.
  // The first of them follow.
  uint32_t halves[3];
};

// The rest of a list, which is stored and read only if it is that long.
struct alignas(16) MoreRivals {
  uint32_t halves[Rivals::kPerVector / 2];
};

__device__ __forceinline__ unsigned half_at(const uint32_t* halves, int index) {
  return index % 2 ? halves[index / 2] >> 16 : halves[index / 2] & 0xffff;
}

// In place of the count, for a box that is not finite.
constexpr unsigned kIsDropped = 0xffff;

// A contender's core and group as halves, so that one instruction compares two. Rounding keeps the
// order of numbers, so if two cores meet, so do their outlines. kNoGroup becomes NaN.
template <class Field>
struct OutlineOf {
  Field left, top, right, bottom, group;
};

template <class Measure>
__device__ __forceinline__ OutlineOf<__half> outline_of(const Contender<Measure>& contender) {
  constexpr unsigned kFiniteHalves = 0x4000, kNotANumber = 0x7fff;
  const unsigned group =
      contender.group == kNoGroup ? kNotANumber : contender.group % kFiniteHalves;
  const Bounds& core = contender.core;
  return {__float2half_rn(core.left), __float2half_rn(core.top), __float2half_rn(core.right),
          __float2half_rn(core.bottom), __ushort_as_half(uint16_t(group))};
}

// The outlines of 256 ranks. Each lane of a warp loads eight: ranks lane, lane + 32, and so on.
// Pair p holds the lane's pth and (p + 4)th.
constexpr int kPairsPerLane = 4, kSpanSize = 2 * kPairsPerLane * kWarp;
struct alignas(16) LaneHalves {
  __half2 pairs[kPairsPerLane];
};

struct Span : OutlineOf<LaneHalves[kWarp]> {
  __device__ __forceinline__ OutlineOf<LaneHalves> share_of(int lane) const {
    return {load_whole(left[lane]), load_whole(top[lane]), load_whole(right[lane]),
            load_whole(bottom[lane]), load_whole(group[lane])};
  }

  __device__ __forceinline__ OutlineOf<__half> at(unsigned rank) const {
    const auto read = [&](const LaneHalves* field) {
      return reinterpret_cast<const __half*>(field)[place_of(rank)];
    };
    return {read(left), read(top), read(right), read(bottom), read(group)};
  }

  __device__ __forceinline__ void set(unsigned rank, const OutlineOf<__half>& outline) {
    const auto write = [&](LaneHalves* field, __half value) {
      reinterpret_cast<__half*>(field)[place_of(rank)] = value;
    };
    write(left, outline.left), write(top, outline.top), write(right, outline.right);
    write(bottom, outline.bottom), write(group, outline.group);
  }

 private:
  static __device__ __forceinline__ unsigned place_of(unsigned rank) {
    const unsigned index = rank % kSpanSize / kWarp;
    return (rank % kWarp * kPairsPerLane + index % kPairsPerLane) * 2 + index / kPairsPerLane;
  }
};

// It starts as zeros.
struct Tally {
  int32_t shortlisted;
  // How many candidates are ranked, and how many of those have their rivals listed.
  int32_t ranked, compared;
  // While rivals are found: the rows taken in the low word, the sure detections in the high one.
  unsigned long long progress;
};

struct Ranking {
  Tally* tallies;
  Key* shortlists;
  Candidate* candidates;
  LargestContender* contenders;
  Span* spans;
  Rivals* rivals;
  MoreRivals* more_rivals;
  // The room for each image, in whole spans, and how much of it to fill. A depth of 0 is no
  // ranking.
  int capacity, depth;
};

// One image's part. It holds an offset, since pointers would each take two registers.
template <class Measure>
class ImageRanking {
 public:
  __device__ __forceinline__ ImageRanking(const Ranking& all, unsigned image)
      : all_(all), image_(image), first_(image * all.capacity) {}

  __device__ __forceinline__ Tally& tally() const { return all_.tallies[image_]; }
  __device__ __forceinline__ Span* spans() const { return all_.spans + first_ / kSpanSize; }
  __device__ __forceinline__ Rivals& rivals(int rank) const { return all_.rivals[first_ + rank]; }

  __device__ __forceinline__ MoreRivals* more_rivals(int rank) const {
    return all_.more_rivals + (first_ + rank) * Rivals::kMoreVectors;
  }

  __device__ __forceinline__ Candidate& candidate(int rank) const {
    return all_.candidates[first_ + rank];
  }

  __device__ __forceinline__ Contender<Measure>& contender(int rank) const {
    return *contenders_at<Measure>(all_.contenders, first_ + rank);
  }

 private:
  const Ranking& all_;
  unsigned image_, first_;
};

template <class Boxes>
struct BoxesCall : NmsCall {
  Ranking ranking;
  Boxes boxes;
};

}  // namespace boxforge
