// The second kernel: one block for each image orders, decodes and suppresses its candidates.
#pragma once

#include "core/decode_nms.hpp"
#include "cuda/select.cuh"

namespace boxforge {

// Four neighbouring lanes share a candidate: a side each to decode, then a share of its pairs.
constexpr int kLanesPerBox = 4, kChunkSize = kRoundSize / kLanesPerBox;
constexpr int kChunkWords = kChunkSize / kWarp;

struct SuppressStorage {
  SelectStorage select;
  Shape shapes[kChunkSize];
  Box boxes[kChunkSize];
  // Bit b of [w][c]: the chunk's candidate 32 w + b is better than c and overlaps it.
  unsigned overlapped_by[kChunkWords][kChunkSize];
  bool alive[kChunkSize];
  unsigned kept[kChunkWords];
};

// A bit for each of up to 32 better shapes that overlaps `shape`. The cheap test runs first for
// all of them, so that a warp pays for the exact one only as often as its busiest lane needs it.
template <class Measure>
__device__ __forceinline__ unsigned overlapping(const Shape* better, int count, const Shape& shape,
                                                float threshold, bool one_is_enough) {
  unsigned near = 0, hits = 0;
  for (int step = 0; step < kWarp; ++step) {
    const int bit = (step + lane_index() % kLanesPerBox) % kWarp;  // Staggered over memory banks.
    if (bit < count && may_overlap(better[bit].footprint, shape.footprint)) near |= 1u << bit;
  }
  for (; near != 0 && !(one_is_enough && hits != 0); near &= near - 1) {
    const int bit = __ffs(int(near)) - 1;
    if (Measure::between(better[bit], shape) > threshold) hits |= 1u << bit;
  }
  return hits;
}

// Whether `vote` holds in any of the lanes that share this lane's candidate.
__device__ __forceinline__ bool any_lane_of_box(bool vote) {
  const int first_lane = lane_index() / kLanesPerBox * kLanesPerBox;
  return (__ballot_sync(kAllLanes, vote) >> first_lane) % (1u << kLanesPerBox) != 0;
}

template <class Measure>
__device__ __forceinline__ bool overlaps_any(const Shape* better, int count, const Shape& shape,
                                             float threshold) {
  const int part = lane_index() % kLanesPerBox;
  for (int first = part * kWarp; first < count; first += kLanesPerBox * kWarp) {
    if (overlapping<Measure>(better + first, count - first, shape, threshold, true)) return true;
  }
  return false;
}

// One warp settles the chunk, 32 candidates at a time. Each vote fixes at least one more candidate,
// and as a rule two or three votes fix them all.
__device__ __forceinline__ void settle(SuppressStorage& shared, int count, bool greedy) {
  for (int word = 0; word * kWarp < count; ++word) {
    const int candidate = word * kWarp + lane_index();
    bool alive = shared.alive[candidate];
    for (int earlier = 0; greedy && alive && earlier < word; ++earlier) {
      alive = (shared.overlapped_by[earlier][candidate] & shared.kept[earlier]) == 0;
    }
    const unsigned rivals = greedy && alive ? shared.overlapped_by[word][candidate] : 0;
    unsigned kept = 0, before;
    do {
      before = kept;
      kept = __ballot_sync(kAllLanes, alive && (rivals & before) == 0);
    } while (kept != before);
    if (lane_index() == 0) shared.kept[word] = kept;
    __syncwarp();
  }
}

// Takes the next `count` candidates after the `seen` ones, of which `kept` were kept. Returns the
// new number kept, which may pass max_det. It costs four barriers, whatever the boxes are.
template <class Measure>
__device__ __forceinline__ int suppress_chunk(const DecodeNmsCall& call, const Key* keys, int count,
                                              int seen, int kept, SuppressStorage& shared) {
  const NmsRules& rules = call.rules;
  const int image = int(blockIdx.x);
  const int candidate = int(threadIdx.x) / kLanesPerBox, part = int(threadIdx.x) % kLanesPerBox;
  const bool present = candidate < count, leads = present && part == 0;
  const bool greedy = rules.suppression == Suppression::kGreedy;
  const bool fast = rules.suppression == Suppression::kFast;

  const int anchor = present ? call.head.anchor_of(keys[candidate]) : 0;
  const float left = present ? call.head.distance(image, anchor, part) : 0;
  const float top = __shfl_down_sync(kAllLanes, left, 1);
  const float right = __shfl_down_sync(kAllLanes, left, 2);
  const float bottom = __shfl_down_sync(kAllLanes, left, 3);
  if (leads) {
    const Box box = call.head.box(image, anchor, left, top, right, bottom);
    const int label = call.head.label_of(keys[candidate]);
    shared.boxes[candidate] = box;
    shared.shapes[candidate] = shape_of<Measure>(box, call.head.rotated, label, rules);
  }
  __syncthreads();

  Shape* suppressors = call.scratch.suppressors_of(image);
  const Shape shape = shared.shapes[present ? candidate : 0];
  const float threshold = rules.overlap_threshold;
  bool alive = present && is_finite(shared.boxes[candidate]);
  const int suppressor_count = greedy ? kept : fast ? seen : 0;
  bool hit = alive && overlaps_any<Measure>(suppressors, suppressor_count, shape, threshold);
  alive = !any_lane_of_box(hit) && alive;
  if (alive && (greedy || fast)) {
    for (int word = part; word * kWarp <= candidate && !hit; word += kLanesPerBox) {
      const int first = word * kWarp;
      const unsigned rivals =
          overlapping<Measure>(shared.shapes + first, candidate - first, shape, threshold, fast);
      shared.overlapped_by[word][candidate] = rivals;
      hit = fast && rivals != 0;
    }
  }
  alive = !any_lane_of_box(hit) && alive;
  if (part == 0) shared.alive[candidate] = alive;
  __syncthreads();

  if (threadIdx.x < kWarp) settle(shared, count, greedy);
  __syncthreads();

  int rank = -1;
  for (int word = 0; word * kWarp < count; ++word) {
    const unsigned bits = shared.kept[word];
    const int bit = candidate % kWarp;
    if (word == candidate / kWarp && (bits >> bit & 1)) rank = kept + count_below(bits, bit);
    kept += __popc(bits);
  }
  if (leads && fast) suppressors[seen + candidate] = shape;
  if (leads && rank >= 0 && rank < rules.max_det) {
    if (greedy) suppressors[rank] = shape;
    call.outputs.write(image, rank, call.head.detection(keys[candidate], shared.boxes[candidate]));
  }
  __syncthreads();
  return kept;
}

template <class Measure>
__global__ void __launch_bounds__(kRoundSize)
    suppress_candidates(const __grid_constant__ DecodeNmsCall call) {
  SuppressStorage& shared = block_shared<SuppressStorage>();
  const int image = int(blockIdx.x), max_det = call.rules.max_det;
  const int found = call.scratch.counts[image];
  const int wanted = lesser(found, call.rules.max_candidates);

  int seen = 0, kept = 0;
  Key ceiling = ~Key(0);
  while (seen < wanted && kept < max_det) {
    const int selected =
        select_round(call.scratch.keys_of(image), found, found - seen, ceiling, shared.select);
    const int round = lesser(selected, wanted - seen);
    ceiling = shared.select.keys[round - 1];
    for (int first = 0; first < round && kept < max_det; first += kChunkSize) {
      const int count = lesser(kChunkSize, round - first);
      kept = suppress_chunk<Measure>(call, shared.select.keys + first, count, seen, kept, shared);
      seen += count;
    }
  }

  for (int rank = kept + int(threadIdx.x); rank < max_det; rank += kRoundSize) {
    call.outputs.write(image, rank, {});
  }
  if (threadIdx.x == 0) {
    call.outputs.counts[image] = lesser(kept, max_det);
    call.outputs.overflow[image] = found - wanted;
  }
}

}  // namespace boxforge
