// The second kernel: one block for each image orders, decodes and suppresses its candidates.
#pragma once

#include "boxforge/nms.hpp"
#include "cuda/select.cuh"

namespace boxforge {

// Four neighbouring lanes share a candidate: a part each to decode, then a share of its pairs.
constexpr int kLanesPerBox = 4, kChunkSize = kRoundSize / kLanesPerBox;
constexpr int kChunkWords = kChunkSize / kWarp;

template <class Boxes>
struct SuppressCall : NmsCall {
  Boxes boxes;
};

// A bit for each candidate of the chunk.
struct ChunkSet {
  unsigned words[kChunkWords];

  __device__ __forceinline__ bool has(int candidate) const {
    return words[candidate / kWarp] >> candidate % kWarp & 1;
  }

  __device__ __forceinline__ int count_before(int end) const {
    int count = end % kWarp ? count_below(words[end / kWarp], end % kWarp) : 0;
    for (int word = 0; word < end / kWarp; ++word) count += __popc(words[word]);
    return count;
  }
};

template <class Measure>
struct SuppressStorage {
  SelectStorage select;
  Contender<Measure> contenders[kChunkSize];
  Box boxes[kChunkSize];
  int labels[kChunkSize];
  // Bit b of [w][c]: the chunk's candidate 32 w + b is better than c and overlaps it.
  unsigned overlapped_by[kChunkWords][kChunkSize];
  bool alive[kChunkSize];
  // Those that outlast suppression, and those of them that the limit for each class lets through.
  ChunkSet survivors, allowed;
};

// Totals over the chunks so far. `listed` may pass max_det.
struct Progress {
  int seen, survivors, listed;
};

__device__ __forceinline__ int own_candidate() { return int(threadIdx.x) / kLanesPerBox; }
__device__ __forceinline__ int own_part() { return int(threadIdx.x) % kLanesPerBox; }

// Whether `vote` holds in any of the lanes that share this lane's candidate.
__device__ __forceinline__ bool any_lane_of_box(bool vote) {
  const int first_lane = lane_index() / kLanesPerBox * kLanesPerBox;
  return (__ballot_sync(kAllLanes, vote) >> first_lane) % (1u << kLanesPerBox) != 0;
}

template <class Measure, class Boxes>
__device__ __forceinline__ void decode_chunk(const SuppressCall<Boxes>& call, const Key* keys,
                                             int count, SuppressStorage<Measure>& shared) {
  const int image = int(blockIdx.x), candidate = own_candidate();
  const bool present = candidate < count;
  const Origin origin = present ? call.merits.origin_of(keys[candidate]) : Origin{};
  float parts[kLanesPerBox] = {present ? call.boxes.part(image, origin, own_part()) : 0};
#pragma unroll
  for (int part = 1; part < kLanesPerBox; ++part) {
    parts[part] = __shfl_down_sync(kAllLanes, parts[0], part);
  }
  if (!present || own_part() != 0) return;
  const Box box = call.boxes.box(image, origin, parts);
  const auto shape = Measure::shape_of(box, call.boxes.rotated);
  const Bounds core = Measure::core(shape, Measure::spread(call.rules.overlap_limit()));
  shared.boxes[candidate] = box;
  shared.labels[candidate] = origin.label;
  shared.contenders[candidate] = {core, shape, call.rules.group_of(origin.label)};
}

// A bit for each of up to 32 better boxes that overlaps `own`. The cheap test runs first for all
// of them, so that a warp pays for the exact one only as often as its busiest lane needs it.
template <class Measure>
__device__ __forceinline__ unsigned overlapping(const Contender<Measure>* better, int count,
                                                const Contender<Measure>& own, float limit,
                                                bool one_is_enough) {
  const Bounds core = own.core;
  unsigned near = 0, hits = 0;
  for (int step = 0; step < kWarp; ++step) {
    const int bit = (step + own_part()) % kWarp;  // Staggered over the memory banks.
    if (bit < count && meet(better[bit].core, core) && better[bit].group == own.group) {
      near |= 1u << bit;
    }
  }
  for (; near != 0 && !(one_is_enough && hits != 0); near &= near - 1) {
    const int bit = __ffs(int(near)) - 1;
    if (Measure::between(better[bit].shape, own.shape) > limit) hits |= 1u << bit;
  }
  return hits;
}

// Holds each candidate against the earlier chunks' suppressors, then against its own chunk.
template <class Measure>
__device__ __forceinline__ void compare_chunk(const NmsCall& call, int count, Progress done,
                                              SuppressStorage<Measure>& shared) {
  const bool greedy = call.rules.suppression == Suppression::kGreedy;
  const bool fast = call.rules.suppression == Suppression::kFast;
  const int candidate = own_candidate(), earlier = greedy ? done.survivors : fast ? done.seen : 0;
  const Contender<Measure>* suppressors = call.scratch.suppressors_of<Measure>(int(blockIdx.x));
  const Contender<Measure>& own = shared.contenders[candidate];
  const float limit = call.rules.overlap_limit();

  bool alive = candidate < count && is_finite(shared.boxes[candidate]), hit = false;
  for (int word = own_part(); alive && !hit && word * kWarp < earlier; word += kLanesPerBox) {
    hit = overlapping(suppressors + word * kWarp, earlier - word * kWarp, own, limit, true) != 0;
  }
  alive = !any_lane_of_box(hit) && alive;
  if (alive && (greedy || fast)) {
    for (int word = own_part(); !hit && word * kWarp <= candidate; word += kLanesPerBox) {
      const int first = word * kWarp;
      const unsigned rivals =
          overlapping(shared.contenders + first, candidate - first, own, limit, fast);
      shared.overlapped_by[word][candidate] = rivals;
      hit = fast && rivals != 0;
    }
  }
  alive = !any_lane_of_box(hit) && alive;
  if (own_part() == 0) shared.alive[candidate] = alive;
}

// One warp settles the chunk, 32 candidates at a time. Each vote fixes at least one more candidate,
// and as a rule two or three votes fix them all.
template <class Storage>
__device__ __forceinline__ void settle(Storage& shared, int count, bool greedy) {
  for (int word = 0; word * kWarp < count; ++word) {
    const int candidate = word * kWarp + lane_index();
    bool alive = shared.alive[candidate];
    for (int earlier = 0; greedy && alive && earlier < word; ++earlier) {
      alive = (shared.overlapped_by[earlier][candidate] & shared.survivors.words[earlier]) == 0;
    }
    const unsigned rivals = greedy && alive ? shared.overlapped_by[word][candidate] : 0;
    unsigned kept = 0, before;
    do {
      before = kept;
      kept = __ballot_sync(kAllLanes, alive && (rivals & before) == 0);
    } while (kept != before);
    if (lane_index() == 0) shared.survivors.words[word] = kept;
    __syncwarp();
  }
}

template <class Storage>
__device__ __forceinline__ void limit_classes(const NmsCall& call, int count, Storage& shared) {
  int32_t* class_counts = call.scratch.class_counts_of(int(blockIdx.x));
  const int candidate = own_candidate(), thread = int(threadIdx.x);
  const bool survives = candidate < count && shared.survivors.has(candidate);
  int ahead = survives && own_part() == 0 ? class_counts[shared.labels[candidate]] : 0;
  for (int other = own_part(); survives && other < candidate; other += kLanesPerBox) {
    ahead += shared.labels[other] == shared.labels[candidate] && shared.survivors.has(other);
  }
  ahead = sum_of_lanes<kLanesPerBox>(ahead);
  if (own_part() == 0) shared.alive[candidate] = survives && ahead < call.rules.max_per_class;
  __syncthreads();

  if (thread < kChunkSize) {
    const unsigned allowed = __ballot_sync(kAllLanes, shared.alive[thread]);
    if (lane_index() == 0) shared.allowed.words[thread / kWarp] = allowed;
    if (shared.alive[thread]) atomicAdd(&class_counts[shared.labels[thread]], 1);
  }
  __syncthreads();
}

// Takes the next `count` candidates. It costs four barriers whatever the boxes are, or six with a
// limit for each class.
template <class Measure, class Boxes>
__device__ __forceinline__ Progress suppress_chunk(const SuppressCall<Boxes>& call, const Key* keys,
                                                   int count, Progress done,
                                                   SuppressStorage<Measure>& shared) {
  const NmsRules& rules = call.rules;
  const bool greedy = rules.suppression == Suppression::kGreedy;
  decode_chunk(call, keys, count, shared);
  __syncthreads();
  compare_chunk(call, count, done, shared);
  __syncthreads();
  if (threadIdx.x < kWarp) settle(shared, count, greedy);
  __syncthreads();
  if (rules.max_per_class) limit_classes(call, count, shared);

  const ChunkSet& listed = rules.max_per_class ? shared.allowed : shared.survivors;
  const int image = int(blockIdx.x), candidate = int(threadIdx.x);
  if (candidate < count) {
    const int slot =
        greedy ? done.survivors + shared.survivors.count_before(candidate) : done.seen + candidate;
    if ((!greedy || shared.survivors.has(candidate)) && slot < call.scratch.suppressors_per_image) {
      call.scratch.template suppressors_of<Measure>(image)[slot] = shared.contenders[candidate];
    }
    const int rank = done.listed + listed.count_before(candidate);
    if (listed.has(candidate) && rank < rules.max_det) {
      const Key key = keys[candidate];
      call.outputs.write(
          image, rank,
          {shared.boxes[candidate], call.merits.score_of(key), call.merits.origin_of(key)});
    }
  }
  done = {done.seen + count, done.survivors + shared.survivors.count_before(count),
          done.listed + listed.count_before(count)};
  __syncthreads();
  return done;
}

template <class Measure, class Boxes>
__global__ void __launch_bounds__(kRoundSize)
    suppress_candidates(const __grid_constant__ SuppressCall<Boxes> call) {
  auto& shared = block_shared<SuppressStorage<Measure>>();
  const int image = int(blockIdx.x), thread = int(threadIdx.x), max_det = call.rules.max_det;
  const int found = call.scratch.counts[image];
  const int wanted = lesser(found, call.rules.max_candidates);
  for (int label = thread; label < call.scratch.class_counts_per_image; label += kRoundSize) {
    call.scratch.class_counts_of(image)[label] = 0;
  }

  Progress done = {};
  Key ceiling = ~Key(0);
  while (done.seen < wanted && done.listed < max_det) {
    const int selected =
        select_round(call.scratch.keys_of(image), found, found - done.seen, ceiling, shared.select);
    const int round = lesser(selected, wanted - done.seen);
    ceiling = shared.select.keys[round - 1];
    for (int first = 0; first < round && done.listed < max_det; first += kChunkSize) {
      const int count = lesser(kChunkSize, round - first);
      done = suppress_chunk(call, shared.select.keys + first, count, done, shared);
    }
  }

  for (int rank = done.listed + thread; rank < max_det; rank += kRoundSize) {
    call.outputs.write(image, rank, {});
  }
  if (thread == 0) {
    call.outputs.counts[image] = lesser(done.listed, max_det);
    call.outputs.overflow[image] = found - wanted;
  }
}

}  // namespace boxforge
