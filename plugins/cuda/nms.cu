// NMS in CUDA: one memset and two kernels, for any batch, any rules and any candidate cap.
#include "core/kernels.hpp"
#include "cuda/collect.cuh"
#include "cuda/suppress.cuh"

namespace boxforge {
namespace {

template <class Boxes>
void launch_both(const NmsCall& call, const Boxes& boxes, cudaStream_t stream) {
  const Merits& merits = call.merits;
  int tiles = 0;
  for (int level = 0; level < merits.level_count; ++level) tiles += tiles_of(merits.levels[level]);

  check_cuda(cudaMemsetAsync(call.scratch.counts, 0, merits.batch * sizeof(int32_t), stream));
  if (tiles > 0) {
    launch(call.rules.multi_label ? collect_every_class : collect_best_class,
           dim3(tiles, merits.batch), kCollectThreads, stream, call);
  }
  with_measure(call.rules.overlap, boxes.rotated, [&](auto measure) {
    launch(suppress_candidates<decltype(measure), Boxes>, dim3(merits.batch), kRoundSize, stream,
           SuppressCall<Boxes>{call, boxes});
  });
}

}  // namespace

void launch_nms(const NmsCall& call, const HeadBoxes& boxes, void* stream) {
  launch_both(call, boxes, static_cast<cudaStream_t>(stream));
}

void launch_nms(const NmsCall& call, const GivenBoxes& boxes, void* stream) {
  launch_both(call, boxes, static_cast<cudaStream_t>(stream));
}

}  // namespace boxforge
