// NMS in CUDA, for any batch, any rules and any candidate cap. On the wide path, kernels that span
// the GPU do most of the work between collecting and suppressing; otherwise one block an image
// does.
//
// Compile it with --fmad=false. Both paths must give the same bytes, and nvcc would fuse other
// multiplications in each kernel that a formula is inlined into.
#include "core/kernels.hpp"
#include "cuda/collect.cuh"
#include "cuda/rank.cuh"
#include "cuda/rivals.cuh"
#include "cuda/suppress.cuh"

namespace boxforge {
namespace {

// One block an image is as quick only if an image has fewer multiprocessors than this, and fewer
// rows of outputs than that: its time grows with the candidates times the boxes kept.
constexpr int kFewestForWide = 2, kRowsForWide = 512;
// More images fill any GPU with a block each, and their rankings would be a lot of memory.
constexpr int kMostWideImages = 128;
// The ranking goes this many candidates deep for each row of the outputs: one for each
// multiprocessor, within these bounds. Ranks that are not needed are wasted work.
constexpr int kLeastDepthPerRow = 4, kMostDepthPerRow = 16;
constexpr int kClearThreads = 128;

bool has_room_to_rank(const Plan& plan) { return plan.workspace_revision() >= 2; }

int ranking_depth(const NmsCall& call, int multiprocessors) {
  const NmsRules& rules = call.rules;
  const int per_row = greater(lesser(multiprocessors, kMostDepthPerRow), kLeastDepthPerRow);
  const int depth =
      rules.is_top_k() ? rules.max_det : greater(rules.max_det, kChunkSize / 2) * per_row;
  return lesser(lesser(depth, kDeepestRanking),
                lesser(call.scratch.keys_per_image, rules.max_candidates));
}

int ranking_capacity(const NmsCall& call) {
  return divide_up(ranking_depth(call, kMostDepthPerRow), kSpanSize) * kSpanSize;
}

int suppressors_per_image(const NmsCall& call, const Plan& plan) {
  const NmsRules& rules = call.rules;
  if (rules.suppression == Suppression::kNone) return 0;
  const int candidates = lesser(call.scratch.keys_per_image, rules.max_candidates);
  if (rules.suppression == Suppression::kFast || rules.max_per_class) return candidates;
  // Ranked candidates are not enlisted in order, so a block's worth beyond max_det may be early.
  return lesser(candidates, rules.max_det + (has_room_to_rank(plan) ? kBlockThreads : 0));
}

struct ClearCall {
  int32_t* counts;
  Tally* tallies;
  int batch;
};

// A kernel, since a memset cannot start a chain.
__global__ void __launch_bounds__(kClearThreads) clear_counts(const ClearCall call) {
  let_next_kernel_start();
  const int image = int(blockIdx.x * kClearThreads + threadIdx.x);
  if (image >= call.batch) return;
  call.counts[image] = 0;
  if (call.tallies) call.tallies[image] = {};
}

template <class Boxes>
void launch_all(const NmsCall& given, const Boxes& boxes, const Call& context) {
  const auto stream = static_cast<cudaStream_t>(context.stream());
  const int batch = given.merits.batch,
            multiprocessors = greater(multiprocessor_count() / batch, 1);
  BoxesCall<Boxes> call = {given, {}, boxes};
  call.scratch.suppressors = context.scratch<LargestContender>("suppressors");
  call.scratch.suppressors_per_image = suppressors_per_image(call, context.plan());
  const bool is_worth_it = multiprocessors >= kFewestForWide ||
                           (call.rules.max_det >= kRowsForWide && !call.rules.is_top_k());
  if (is_worth_it && has_room_to_rank(context.plan()) && batch <= kMostWideImages) {
    call.ranking = {
        context.scratch<Tally>("tallies"),          context.scratch<Key>("shortlists"),
        context.scratch<Candidate>("candidates"),   context.scratch<LargestContender>("contenders"),
        context.scratch<Span>("outlines"),          context.scratch<Rivals>("rivals"),
        context.scratch<MoreRivals>("more rivals"), ranking_capacity(call),
        ranking_depth(call, multiprocessors)};
  }

  launch(clear_counts, divide_up(batch, kClearThreads), kClearThreads, stream,
         ClearCall{call.scratch.counts, call.ranking.tallies, batch});
  if (const CollectCall collect(call, multiprocessors); collect.tiles > 0) {
    launch_chained(call.rules.multi_label ? collect_every_class : collect_best_class,
                   dim3(collect.tiles, batch), kTileThreads, stream, collect);
  }
  const int depth = call.ranking.depth;
  if (depth > 0 && needs_shortlist(call.scratch.keys_per_image, depth)) {
    launch_chained(shortlist_keys, dim3(multiprocessors, batch), kBlockThreads, stream,
                   ShortlistCall{call.scratch, call.ranking});
  }
  with_measure(call.rules.overlap, boxes.rotated, [&](auto measure) {
    using Measure = decltype(measure);
    if (depth > 0) {
      const int blocks = lesser(multiprocessors, divide_up(depth, kWarp / kLanesPerBox));
      launch_chained(rank_candidates<Measure, Boxes>, dim3(blocks, batch), kBlockThreads, stream,
                     call);
    }
    if (depth > 0 && call.rules.suppression != Suppression::kNone) {
      const int blocks = lesser(multiprocessors * kRivalsBlocks, divide_up(depth, kRivalsWarps));
      launch_chained(find_rivals<Measure>, dim3(blocks, batch), kRivalsThreads, stream,
                     RivalsCall{call.rules, call.ranking});
    }
    launch_chained(suppress_candidates<Measure, Boxes>, dim3(batch), kBlockThreads, stream, call);
  });
}

}  // namespace

// It must not depend on the GPU, which may be another when an engine runs.
void prepare_nms(const NmsCall& call, Plan& plan) {
  const int64_t batch = call.merits.batch, images = lesser(call.merits.batch, kMostWideImages);
  plan.scratch<LargestContender>("suppressors", batch * suppressors_per_image(call, plan));
  if (!has_room_to_rank(plan)) return;
  const bool may_shortlist = needs_shortlist(call.scratch.keys_per_image, 0);
  const int64_t ranks = images * ranking_capacity(call);
  plan.scratch<Tally>("tallies", images);
  plan.scratch<Key>("shortlists",
                    may_shortlist ? images * shortlist_size(ranking_capacity(call)) : 0);
  plan.scratch<Candidate>("candidates", ranks);
  plan.scratch<LargestContender>("contenders", ranks);
  plan.scratch<Span>("outlines", ranks / kSpanSize);
  plan.scratch<Rivals>("rivals", ranks);
  plan.scratch<MoreRivals>("more rivals", ranks * Rivals::kMoreVectors);
}

void launch_nms(const NmsCall& call, const HeadBoxes& boxes, const Call& context) {
  launch_all(call, boxes, context);
}

void launch_nms(const NmsCall& call, const GivenBoxes& boxes, const Call& context) {
  launch_all(call, boxes, context);
}

}  // namespace boxforge
