// On the wide path, lists each ranked candidate's rivals, the better candidates
// that overlap it. A warp takes a row of up to four candidates. The grid is blocks by images.
#pragma once

#include "cuda/chain.cuh"
#include "cuda/ranking.cuh"

namespace boxforge {

constexpr int kRivalsThreads = 256, kRivalsWarps = kRivalsThreads / kWarp, kRivalsBlocks = 3;
constexpr int kLongestRow = 4;
// In a set of pairs, bit 4 j + c stands for the lane's jth outline and the row's cth candidate.
constexpr unsigned kPairsOfFirst = 0x11111111;

struct RivalsCall {
  NmsRules rules;
  Ranking ranking;
};

// Every row starts with the same spans, so a block fetches this many at once.
constexpr int kStagedSpans = 8;

// A candidate's Rivals and MoreRivals, while they grow.
struct alignas(16) GrowingRivals {
  unsigned near;
  uint16_t count, listed[Rivals::kMost];
};
constexpr int kListVectors = 1 + Rivals::kMoreVectors;
static_assert(sizeof(GrowingRivals) == kListVectors * sizeof(uint4));

constexpr unsigned kQueueSize = 2 * kWarp;

struct RowStorage {
  GrowingRivals lists[kLongestRow];
  int counts[kLongestRow];
  // Pairs whose outlines meet. They wait here until every lane has one to measure.
  unsigned queue[kQueueSize];
};

struct RivalsStorage {
  Span spans[kStagedSpans];
  RowStorage rows[kRivalsWarps];
};

__device__ __forceinline__ void stage_spans(const Span* spans, int count, Span* staged) {
  constexpr int kLoads = kStagedSpans * sizeof(Span) / sizeof(uint4) / kRivalsThreads;
  const unsigned vectors = lesser(count, kStagedSpans) * unsigned(sizeof(Span) / sizeof(uint4));
  uint4 loaded[kLoads];
#pragma unroll
  for (unsigned load = 0, index = threadIdx.x; load < kLoads; ++load, index += kRivalsThreads) {
    if (index < vectors) loaded[load] = reinterpret_cast<const uint4*>(spans)[index];
  }
#pragma unroll
  for (unsigned load = 0, index = threadIdx.x; load < kLoads; ++load, index += kRivalsThreads) {
    if (index < vectors) reinterpret_cast<uint4*>(staged)[index] = loaded[load];
  }
  __syncthreads();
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
__device__ __forceinline__ unsigned pairs_before(unsigned first) {
  const int ahead = int(first % kWarp) - lane_index();
  const unsigned shift = first % kSpanSize / kWarp * kLongestRow;
  const unsigned later_places = ahead > 0 ? 0xfu : 0xeu << lesser(-ahead, kLongestRow) & 0xfu;
  return later_places << shift | ((1u << shift) - 1);
}

// A warp's search for the rivals of `kLength` candidates, from rank `first` on.
template <class Measure, int kLength>
class Row {
 public:
  __device__ __forceinline__ Row(const NmsRules& rules, const ImageRanking<Measure>& ranking,
                                 int first, int ranked, RivalsStorage& shared)
      : ranking_(ranking),
        staged_(shared.spans),
        shared_(shared.rows[warp_index()]),
        first_(first),
        length_(lesser(kLength, ranked - first)),
        enough_(rules.suppression == Suppression::kFast ? 1 : Rivals::kMost + 1),
        limit_(rules.overlap_limit()),
        open_(((1u << length_) - 1) * kPairsOfFirst) {
#pragma unroll
    for (int place = 0; place < kLength; ++place) {
      own_[place] = span_at(first_ / kSpanSize).at(first_ + place);
      dropped_ |= unsigned(__hisnan(own_[place].group)) << place;
    }
    const int lane = lane_index();
    if (lane < kLength * kListVectors) reinterpret_cast<uint4*>(shared_.lists)[lane] = {};
    if (lane < kLongestRow) shared_.counts[lane] = lane < length_ ? 0 : enough_;
  }

  __device__ __forceinline__ void search() {
    const unsigned last = first_ / kSpanSize;
    for (unsigned span = 0; span <= last && open_ != 0; ++span) {
      const auto others = span_at(span).share_of(lane_index());
      unsigned near = 0;
#pragma unroll
      for (int place = 0; place < kLength; ++place) near |= meeting(others, own_[place], place);
      if (span == last) near &= pairs_before(first_);
      for (unsigned adding = 1; adding != 0;) {
        near &= open_;
        adding = __ballot_sync(kAllLanes, near != 0);
        if (near != 0) {
          const unsigned bit = lowest_bit(near);
          const unsigned better = span * kSpanSize + bit / kLongestRow * kWarp + lane_index();
          shared_.queue[(queued_ + count_below(adding, lane_index())) % kQueueSize] =
              better * kLongestRow + bit % kLongestRow;
          near &= near - 1;
        }
        queued_ += __popc(adding);
        if (queued_ - measured_ >= (adding == 0 && span == last ? 1u : kWarp)) measure_queued();
      }
    }
  }

  // Returns how many of the candidates are sure to be kept.
  __device__ __forceinline__ int store() {
    __syncwarp();
    const unsigned place = unsigned(lane_index()) / kListVectors,
                   part = lane_index() % kListVectors;
    bool is_sure = false;
    if (int(place) < length_) {
      const unsigned rank = first_ + place, count = shared_.counts[place];
      uint4 vector = reinterpret_cast<const uint4*>(shared_.lists)[lane_index()];
      if (part == 0) {
        const bool is_dropped = dropped_ >> place & 1;
        vector.y |= is_dropped ? kIsDropped : count;
        is_sure = (vector.x | vector.y) == 0;
        reinterpret_cast<uint4&>(ranking_.rivals(rank)) = vector;
      } else if (count > Rivals::kFirst + (part - 1) * Rivals::kPerVector) {
        reinterpret_cast<uint4*>(ranking_.more_rivals(rank))[part - 1] = vector;
      }
    }
    __syncwarp();
    return __popc(__ballot_sync(kAllLanes, is_sure));
  }

 private:
  __device__ __forceinline__ const Span& span_at(unsigned index) const {
    return (index < kStagedSpans ? staged_ : ranking_.spans())[index];
  }

  // Takes the oldest pair for each lane, since a better rival is likelier to be kept. Then
  // closes the candidates that have enough rivals.
  __device__ __forceinline__ void measure_queued() {
    __syncwarp();
    const unsigned own_turn = measured_ + lane_index();
    measured_ += kWarp;
    if (own_turn < queued_) {
      const unsigned pair = shared_.queue[own_turn % kQueueSize];
      const unsigned better = pair / kLongestRow, place = pair % kLongestRow;
      const Contender<Measure> rival = load_whole(ranking_.contender(better));
      const Contender<Measure> own = load_whole(ranking_.contender(first_ + place));
      // With no branch between them, all the loads make one trip to memory.
      if (Measure::between(rival.shape, own.shape) > (may_overlap(rival, own) ? limit_ : 1)) {
        GrowingRivals& list = shared_.lists[place];
        if (better / kWarp == first_ / kWarp) {
          atomicOr(&list.near, 1u << better % kWarp);
        } else if (const int slot = atomicAdd(&shared_.counts[place], 1); slot < Rivals::kMost) {
          list.listed[slot] = uint16_t(better + kWarp);
        }
      }
    }
    __syncwarp();
    open_ = __ballot_sync(kAllLanes, shared_.counts[lane_index() % kLongestRow] < enough_);
  }

  const ImageRanking<Measure>& ranking_;
  const Span* staged_;
  RowStorage& shared_;
  const unsigned first_;
  const int length_, enough_;
  const float limit_;
  OutlineOf<__half> own_[kLength];
  // The pairs of candidates that still need rivals.
  unsigned open_;
  unsigned dropped_ = 0, queued_ = 0, measured_ = 0;
};

// After its first row a warp takes the next that is free, so those taken are always the best. Once
// they hold max_det candidates without a rival, no later one can be listed, and the warps stop.
template <class Measure>
__device__ __forceinline__ void take_rows(const NmsRules& rules,
                                          const ImageRanking<Measure>& ranking, int ranked,
                                          RivalsStorage& shared) {
  const int warps = int(gridDim.x) * kRivalsWarps;
  const int sure_enough = rules.max_per_class ? INT32_MAX : rules.max_det;
  int first = (warp_index() * int(gridDim.x) + int(blockIdx.x)) * kLongestRow;
  if (int(blockIdx.x) * kLongestRow >= ranked) return;
  stage_spans(ranking.spans(), divide_up(ranked, kSpanSize), shared.spans);
  while (first < ranked) {
    Row<Measure, kLongestRow> row(rules, ranking, first, ranked, shared);
    row.search();
    const int sure = row.store();
    if (warps * kLongestRow >= ranked) return;
    unsigned long long progress = 0;
    if (lane_index() == 0) progress = atomicAdd(&ranking.tally().progress, 1 + (Key(sure) << 32));
    progress = __shfl_sync(kAllLanes, progress, 0);
    const int sure_before = int(progress >> 32);
    first = (warps + int(uint32_t(progress))) * kLongestRow;
    if (sure_before + sure < sure_enough) continue;
    if (sure_before < sure_enough && lane_index() == 0) {
      ranking.tally().compared = lesser(first, ranked);
    }
    return;
  }
}

template <class Measure>
__global__ void __launch_bounds__(kRivalsThreads, kRivalsBlocks)
    find_rivals(const __grid_constant__ RivalsCall call) {
  let_next_kernel_start();
  RivalsStorage& shared = block_shared<RivalsStorage>();
  const ImageRanking<Measure> ranking(call.ranking, blockIdx.y);
  wait_for_previous_kernel();
  const int ranked = ranking.tally().ranked, first = int(blockIdx.x) * kRivalsWarps;
  if (ranked > int(gridDim.x) * kRivalsWarps) return take_rows(call.rules, ranking, ranked, shared);
  // With a warp for each candidate, the longest search is shortest.
  if (first >= ranked) return;
  stage_spans(ranking.spans(), first / kSpanSize + 1, shared.spans);
  if (first + warp_index() >= ranked) return;
  Row<Measure, 1> row(call.rules, ranking, first + warp_index(), ranked, shared);
  row.search();
  row.store();
}

}  // namespace boxforge
