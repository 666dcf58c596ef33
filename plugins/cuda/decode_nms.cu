// Decode + NMS in CUDA: one memset and two kernels, for any batch and any candidate cap.
#include "cuda/collect.cuh"
#include "cuda/suppress.cuh"

namespace boxforge {

void launch_decode_nms(const DecodeNmsCall& call, void* opaque_stream) {
  const auto stream = static_cast<cudaStream_t>(opaque_stream);
  const DflHead& head = call.head;
  int tiles = 0;
  for (int level = 0; level < head.level_count; ++level) tiles += tiles_of(head.levels[level]);

  check_cuda(cudaMemsetAsync(call.scratch.counts, 0, head.batch * sizeof(int32_t), stream));
  if (tiles > 0) launch(collect_candidates, dim3(tiles, head.batch), kCollectThreads, stream, call);
  with_measure(call.rules, head.rotated, [&](auto measure) {
    launch(suppress_candidates<decltype(measure)>, dim3(head.batch), kRoundSize, stream, call);
  });
}

}  // namespace boxforge
