// The third kernel of the wide path: lists each ranked candidate's rivals, the better candidates
// that overlap it. A warp takes a row of up to four candidates. The grid is blocks by images.
#pragma once

#include "cuda/chain.cuh"
#include "cuda/ranking.cuh"

namespace boxforge {

constexpr int kRivalsThreads = 256, kRivalsWarps = kRivalsThreads / kWarp, kRivalsBlocks = 2;
constexpr int kLongestRow = 4;
// In a set of pairs, bit 4 j + c stands for the lane's jth outline and the row's cth candidate.
constexpr unsigned kPairsOfFirst = 0x11111111;

struct RivalsCall {
  NmsRules rules;
  Ranking ranking;
};

struct alignas(16) RowStorage {
  uint16_t lists[kLongestRow][Rivals::kMost + 1];
  int counts[kLongestRow];
  // Pairs whose outlines meet. They wait here until every lane has one to measure.
  int queue[2 * kWarp];
};

struct RivalsStorage {
  RowStorage rows[kRivalsWarps];
};

__device__ __forceinline__ OutlineOf<LaneHalves> own_share_of(const Span& span) {
  const int lane = lane_index();
  return {span.left[lane], span.top[lane], span.right[lane], span.bottom[lane], span.group[lane]};
}

// The pairs whose outlines meet, for the candidate at `place` in the row.
__device__ __forceinline__ unsigned meeting(const OutlineOf<LaneHalves>& others,
                                            const OutlineOf<__half>& own, int place) {
  unsigned pairs = 0;
#pragma unroll
  for (int pair = 0; pair < kPairsPerLane; ++pair) {
    pairs |= __hle2_mask(others.left.pairs[pair], __half2half2(own.right)) &
             __hle2_mask(__half2half2(own.left), others.right.pairs[pair]) &
             __hle2_mask(others.top.pairs[pair], __half2half2(own.bottom)) &
             __hle2_mask(__half2half2(own.top), others.bottom.pairs[pair]) &
             __heq2_mask(__half2half2(own.group), others.group.pairs[pair]) &
             0x10001u << (pair * kLongestRow + place);
  }
  return pairs;
}

// In the span that holds the row, the pairs whose outline has the better rank.
__device__ __forceinline__ unsigned pairs_before(int first) {
  const int ahead = first % kWarp - lane_index(), shift = first % kSpanSize / kWarp * kLongestRow;
  const unsigned later_places = ahead > 0 ? 0xfu : 0xeu << lesser(-ahead, kLongestRow) & 0xfu;
  return later_places << shift | ((1u << shift) - 1);
}

// Measures the last `count` of the `queued` pairs. Returns the pairs that are still of interest:
// those of candidates with fewer than `enough` rivals.
template <class Measure>
__device__ __forceinline__ unsigned measure_queued(const Contender<Measure>* contenders, int first,
                                                   int queued, int count, float limit, int enough,
                                                   RowStorage& shared) {
  __syncwarp();
  if (lane_index() < count) {
    const int pair = shared.queue[queued - count + lane_index()];
    const int better = pair / kLongestRow, place = pair % kLongestRow;
    const Contender<Measure> rival = contenders[better], own = contenders[first + place];
    if (may_overlap(rival, own) && Measure::between(rival.shape, own.shape) > limit) {
      const int slot = atomicAdd(&shared.counts[place], 1);
      if (slot < Rivals::kMost) shared.lists[place][slot + 1] = uint16_t(better);
    }
  }
  __syncwarp();
  return __ballot_sync(kAllLanes, shared.counts[lane_index() % kLongestRow] < enough);
}

// Returns how many of the row's candidates are sure to be kept.
template <class Measure>
__device__ __forceinline__ int compare_row(const NmsRules& rules,
                                           const ImageRanking<Measure>& ranking, int first,
                                           int length, RowStorage& shared) {
  const int lane = lane_index(), last_span = first / kSpanSize;
  const int enough = rules.suppression == Suppression::kFast ? 1 : Rivals::kMost + 1;
  const float limit = rules.overlap_limit();
  OutlineOf<LaneHalves> next = own_share_of(ranking.spans[0]);
  OutlineOf<__half> own[kLongestRow];
#pragma unroll
  for (int place = 0; place < kLongestRow; ++place) {
    own[place] = outline_of(ranking.contenders[first + lesser(place, length - 1)]);
  }
  uint32_t* words = reinterpret_cast<uint32_t*>(shared.lists);
  words[lane] = 0;
  if (lane < kLongestRow) shared.counts[lane] = lane < length ? 0 : enough;

  unsigned open = ((1u << length) - 1) * kPairsOfFirst;
  int queued = 0;
  for (int span = 0; span <= last_span && open != 0; ++span) {
    const OutlineOf<LaneHalves> others = next;
    if (span < last_span) next = own_share_of(ranking.spans[span + 1]);
    unsigned near = meeting(others, own[0], 0);
    if (length > 1) {
#pragma unroll
      for (int place = 1; place < kLongestRow; ++place) near |= meeting(others, own[place], place);
    }
    near &= span < last_span ? open : open & pairs_before(first);
    for (;;) {
      const unsigned adding = __ballot_sync(kAllLanes, near != 0);
      if (near != 0) {
        const int bit = lowest_bit(near), better = span * kSpanSize + bit / kLongestRow * kWarp + lane;
        shared.queue[queued + count_below(adding, lane)] = better * kLongestRow + bit % kLongestRow;
        near &= near - 1;
      }
      queued += __popc(adding);
      const bool is_end = adding == 0 && span == last_span;
      if (queued >= kWarp || (is_end && queued > 0)) {
        const int count = lesser(queued, kWarp);
        open = measure_queued(ranking.contenders, first, queued, count, limit, enough, shared);
        queued -= count, near &= open;
      }
      if (adding == 0) break;
    }
  }
  __syncwarp();
  constexpr int kWords = sizeof(Rivals) / sizeof(uint32_t);
  const int place = lane / kWords, count = shared.counts[place];
  const bool is_first_word = lane % kWords == 0;
  bool is_sure = false;
  if (place < length) {
    ranking.rivals[first + place].words[lane % kWords] = words[lane] | (is_first_word ? count : 0);
    // A box that is not finite has an empty core.
    is_sure = is_first_word && count == 0 && ranking.contenders[first + place].core.left < INFINITY;
  }
  __syncwarp();
  return __popc(__ballot_sync(kAllLanes, is_sure));
}

// After its first row a warp takes the next that is free, so those taken are always the best. Once
// they hold max_det candidates without a rival, no later one can be listed, and the warps stop.
template <class Measure>
__global__ void __launch_bounds__(kRivalsThreads, kRivalsBlocks)
    find_rivals(const __grid_constant__ RivalsCall call) {
  let_next_kernel_start();
  RowStorage& shared = block_shared<RivalsStorage>().rows[warp_index()];
  const auto ranking = call.ranking.of<Measure>(int(blockIdx.y));
  const int warps = int(gridDim.x) * kRivalsWarps;
  const int sure_enough = call.rules.max_per_class ? INT32_MAX : call.rules.max_det;
  wait_for_previous_kernel();
  const int ranked = ranking.tally.ranked, length = ranked <= warps ? 1 : kLongestRow;
  int first = (warp_index() * int(gridDim.x) + int(blockIdx.x)) * length;
  while (first < ranked) {
    const int sure = compare_row(call.rules, ranking, first, lesser(length, ranked - first), shared);
    if (warps * length >= ranked) return;
    unsigned long long progress = 0;
    if (lane_index() == 0) progress = atomicAdd(&ranking.tally.progress, 1 + (Key(sure) << 32));
    progress = __shfl_sync(kAllLanes, progress, 0);
    const int sure_before = int(progress >> 32);
    first = (warps + int(uint32_t(progress))) * length;
    if (sure_before + sure < sure_enough) continue;
    if (sure_before < sure_enough && lane_index() == 0) {
      ranking.tally.compared = lesser(first, ranked);
    }
    return;
  }
}

}  // namespace boxforge
