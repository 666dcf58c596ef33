// Greedy suppression from lists of rivals: a candidate is kept if none of its rivals is.
#pragma once

#include "cuda/ranking.cuh"

namespace boxforge {

// For 32 ranks: those that are kept, and those that are not ruled out.
struct alignas(8) Fates {
  __device__ __forceinline__ bool has_doubts() const { return kept != possible; }

  unsigned kept, possible;
};

// Follows the chains within a warp, two links a turn. `near` are the lane's rivals in its own word,
// and `is_clear` says that no other rival can be kept.
__device__ __forceinline__ Fates follow_in_warp(unsigned kept, bool is_possible, bool is_clear,
                                                unsigned near) {
  for (;;) {
    const unsigned possible = __ballot_sync(kAllLanes, is_possible && (near & kept) == 0);
    const unsigned now_kept = __ballot_sync(kAllLanes, is_clear && (near & possible) == 0);
    if (now_kept == kept) return {kept, possible};
    kept = now_kept;
  }
}

// Each thread has a candidate of the next 1,024 ranks; all earlier `fates` are known. A pass finishes
// at least one more warp, and as a rule one or two finish all. Returns whether doubts remain, which
// only an incomplete list can cause.
__device__ __forceinline__ bool follow_rivals(const Rivals& rivals, bool is_present, int rank,
                                              Fates* fates, Fates& own) {
  const int word = rank / kWarp, count = rivals.count();
  own = {__ballot_sync(kAllLanes, is_present && count == 0), __ballot_sync(kAllLanes, is_present)};
  if (lane_index() == 0) fates[word] = own;
  __syncthreads();
  for (;;) {
    const Fates before = own;
    if (own.has_doubts()) {
      bool is_possible = own.possible >> lane_index() & 1, is_clear = count <= Rivals::kMost;
      unsigned near = 0;
#pragma unroll
      for (int index = 0; index < Rivals::kMost; ++index) {
        if (index >= count || !is_possible) break;
        const int rival = rivals.rank(index);
        const unsigned bit = 1u << rival % kWarp;
        const Fates theirs = fates[rival / kWarp];
        if (rival / kWarp == word) {
          near |= bit;
        } else if (theirs.possible & bit) {
          is_clear = false;
        }
        is_possible = (theirs.kept & bit) == 0;
      }
      own = follow_in_warp(own.kept, is_possible, is_possible && is_clear, near);
    }
    const bool has_doubts = __syncthreads_or(own.has_doubts());
    if (lane_index() == 0) fates[word] = own;
    if (!has_doubts) return false;
    if (!__syncthreads_or(own.kept != before.kept || own.possible != before.possible)) return true;
  }
}

}  // namespace boxforge
