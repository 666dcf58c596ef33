// Greedy suppression from lists of rivals: a candidate is kept if none of its rivals is.
#pragma once

#include "cuda/ranking.cuh"

namespace boxforge {

// For 32 ranks: those that are kept, and those that are not ruled out.
struct alignas(8) Fates {
  __device__ __forceinline__ bool has_doubts() const { return kept != possible; }

  unsigned kept, possible;
};

// Entry 0 stands for no rival, and is always empty. Word w of the ranks is entry w + 1.
using AllFates = Fates[kDeepestRanking / kWarp + kBlockWarps + 1];

__device__ __forceinline__ Fates& fates_of(AllFates& all, int rank) {
  return all[unsigned(rank) / kWarp + 1];
}

// Joins the fates of listed rivals, in the lowest bits.
template <int kWords>
__device__ __forceinline__ void look_up(const uint32_t (&halves)[kWords], int first,
                                        const AllFates& all, Fates& any) {
  Fates theirs[2 * kWords];
#pragma unroll
  for (int index = first; index < 2 * kWords; ++index)
    theirs[index] = all[half_at(halves, index) / kWarp];
#pragma unroll
  for (int index = first; index < 2 * kWords; ++index) {
    const unsigned bit = half_at(halves, index) % kWarp;
    any.kept |= theirs[index].kept >> bit;
    any.possible |= theirs[index].possible >> bit;
  }
}

// What the listed rivals' fates, and then those within the warp, make of its candidates. A list is
// read only up to a rival that is still possible, and `fallen` says how far that has come.
__device__ __forceinline__ Fates follow_once(Fates own, const Rivals& rivals,
                                             const MoreRivals* more, int& fallen,
                                             const AllFates& all) {
  const int count = half_at(rivals.halves, 0), listed = lesser(count, Rivals::kMost);
  Fates any = {~own.possible >> lane_index(), 0};
  const auto is_undecided = [&] { return fallen < listed && !((any.kept | any.possible) & 1); };
  if (fallen == 0 && is_undecided()) {
    look_up(rivals.halves, 1, all, any);
    if (is_undecided()) fallen = Rivals::kFirst;
  }
  while (is_undecided()) {
    look_up(load_whole(more[unsigned(fallen) / Rivals::kPerVector]).halves, 0, all, any);
    if (is_undecided()) fallen += Rivals::kPerVector;
  }
  const bool is_possible = !(any.kept & 1), is_clear = is_possible && fallen >= count;
  // A turn follows a chain for two links.
  for (unsigned kept = own.kept;;) {
    const unsigned possible = __ballot_sync(kAllLanes, is_possible && !(rivals.near & kept));
    const unsigned now_kept = __ballot_sync(kAllLanes, is_clear && !(rivals.near & possible));
    if (now_kept == kept || now_kept == possible) return {now_kept, possible};
    kept = now_kept;
  }
}

// Each thread has a candidate of the next 1,024 ranks; all earlier fates are known. A pass finishes
// at least one more warp, and as a rule two or three finish all. Returns whether doubts remain,
// which only an incomplete list can cause.
__device__ __forceinline__ bool follow_rivals(const Rivals& rivals, const MoreRivals* more,
                                              int rank, Fates own, AllFates& all) {
  const auto publish = [&] {
    if (lane_index() == 0) fates_of(all, rank) = own;
  };
  publish();
  if (!__syncthreads_or(own.has_doubts())) return false;
  for (int fallen = 0;;) {
    const Fates before = own;
    if (own.has_doubts()) own = follow_once(own, rivals, more, fallen, all);
    const bool has_doubts = __syncthreads_or(own.has_doubts());
    publish();
    const bool has_changed =
        __syncthreads_or(own.kept != before.kept || own.possible != before.possible);
    if (!has_doubts || !has_changed) return has_doubts;
  }
}

}  // namespace boxforge
