// One block finds which of a chunk of candidates survive, by testing their pairs.
#pragma once

#include "cuda/decode.cuh"

namespace boxforge {

constexpr int kChunkWords = kChunkSize / kWarp;

template <class Measure>
struct ContestStorage {
  // The chunk is filled in the order of ranks, and a barrier follows.
  __device__ __forceinline__ void enter(int place, const Contender<Measure>& contender) {
    store_whole(contenders[place], contender);
    is_beaten[place] = false;
  }

  __device__ __forceinline__ bool has_survived(int place) const {
    return survivors[place / kWarp] >> place % kWarp & 1;
  }

  Contender<Measure> contenders[kChunkSize];
  int is_beaten[kChunkSize];
  // Bit b of [w][c]: the chunk's candidate 32 w + b is better than c and overlaps it.
  unsigned overlapped_by[kChunkWords][kChunkSize];
  unsigned survivors[kChunkWords];
  // How many have become suppressors.
  int enlisted;
};

// Makes a contender suppress those of later chunks. Every lane of a warp must call it. The list has
// room for all that can matter before max_det are listed.
template <class Measure>
__device__ __forceinline__ void enlist(const NmsScratch& scratch, bool wanted,
                                       const Contender<Measure>* contender,
                                       ContestStorage<Measure>& shared) {
  const int slot = reserve_slot(&shared.enlisted, wanted);
  if (wanted && slot < scratch.suppressors_per_image) {
    store_whole(scratch.suppressors_of<Measure>(int(blockIdx.x))[slot], load_whole(*contender));
  }
}

// A bit for each of up to 32 `others` that is `eligible`, better than `own`, and overlaps it. The
// cheap test runs first for all of them, so that a warp pays for the exact one only as often as its
// busiest lane needs it.
template <class Measure>
__device__ __forceinline__ unsigned overlapping(const Contender<Measure>* others, int count,
                                                unsigned eligible, const Contender<Measure>& own,
                                                float limit, bool one_is_enough) {
  unsigned near = 0, hits = 0;
#pragma unroll 2
  for (const Contender<Measure>* other = others + count; other != others;) {
    near <<= 1;
    if (may_overlap(load_whole(*--other), own)) near |= 1;
  }
  for (near &= eligible; near != 0 && !(one_is_enough && hits != 0); near &= near - 1) {
    const Contender<Measure>& other = others[lowest_bit(near)];
    if (Measure::between(other.shape, own.shape) > (other.rank < own.rank ? limit : 1)) {
      hits |= near & -near;
    }
  }
  return hits;
}

// One warp settles the chunk, 32 candidates at a time. Each vote fixes at least one more candidate,
// and as a rule two or three votes fix them all.
template <class Storage>
__device__ __forceinline__ void settle(Storage& shared, int count, bool greedy) {
  for (int word = 0; word * kWarp < count; ++word) {
    const int place = word * kWarp + lane_index();
    bool alive = place < count && !shared.is_beaten[place];
    for (int earlier = 0; alive && earlier < word + !greedy; ++earlier) {
      const unsigned suppressing = greedy ? shared.survivors[earlier] : kAllLanes;
      alive = (shared.overlapped_by[earlier][place] & suppressing) == 0;
    }
    const unsigned rivals = alive ? shared.overlapped_by[word][place] : 0;
    unsigned kept = 0, before;
    do {
      before = kept;
      kept = __ballot_sync(kAllLanes, alive && (rivals & before) == 0);
    } while (kept != before);
    if (lane_index() == 0) shared.survivors[word] = kept;
    __syncwarp();
  }
}

// Holds each candidate against the suppressors, then against its own chunk. A lane takes a
// candidate, and the warps that have the same 32 split the others, so a short chunk keeps them all
// busy.
template <class Measure>
__device__ __forceinline__ void contest(const NmsCall& call, int count,
                                        ContestStorage<Measure>& shared) {
  const bool greedy = call.rules.suppression == Suppression::kGreedy;
  const float limit = call.rules.overlap_limit();
  const int rows = divide_up(count, kWarp), parts = kBlockWarps / rows;
  const int row = warp_index() / parts, part = warp_index() % parts;
  const int place = row * kWarp + lane_index();
  const Contender<Measure>& own = shared.contenders[lesser(place, count - 1)];

  const Contender<Measure>* suppressors = call.scratch.suppressors_of<Measure>(int(blockIdx.x));
  const int enlisted = lesser(shared.enlisted, call.scratch.suppressors_per_image);
  const int step = lesser(divide_up(enlisted, parts), kWarp);
  for (int first = part * step; place < count && first < enlisted; first += parts * step) {
    if (overlapping(suppressors + first, lesser(enlisted - first, step), kAllLanes, own, limit,
                    true)) {
      atomicExch(&shared.is_beaten[place], true);
      break;
    }
  }
  __syncthreads();

  for (int word = part; word <= row && row < rows; word += parts) {
    const int first = word * kWarp, other = first + lane_index();
    const unsigned eligible =
        __ballot_sync(kAllLanes, other < count && !(greedy && shared.is_beaten[other]));
    if (place >= count || shared.is_beaten[place]) continue;
    const unsigned better = word < row ? kAllLanes : (1u << lane_index()) - 1;
    shared.overlapped_by[word][place] =
        overlapping(shared.contenders + first, lesser(count - first, kWarp), eligible & better, own,
                    limit, !greedy);
  }
  __syncthreads();
  if (warp_index() == 0) settle(shared, count, greedy);
  __syncthreads();
}

}  // namespace boxforge
