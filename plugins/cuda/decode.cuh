// Decodes candidates into the forms that are listed and compared.
#pragma once

#include "boxforge/nms.hpp"
#include "cuda/block.cuh"

namespace boxforge {

// Four neighbouring lanes share a candidate, and decode a part each.
constexpr int kLanesPerBox = 4, kChunkSize = kBlockThreads / kLanesPerBox;

struct alignas(16) Candidate {
  Key key;
  Box box;
  int32_t padding;  // So that whole vectors are stored.
};

// Which of the block's chunk of candidates this thread helps to decode.
__device__ __forceinline__ int own_candidate() { return int(threadIdx.x) / kLanesPerBox; }

// Every lane of a warp must call it, with a key of 0 if it has no candidate. One lane of each
// candidate calls `store(candidate, contender)`.
template <class Measure, class Call, class Store>
__device__ __forceinline__ void decode(const Call& call, int image, Key key, int rank,
                                       Store store) {
  if (!__any_sync(kAllLanes, key != 0)) return;
  const int own_part = int(threadIdx.x) % kLanesPerBox;
  const Origin origin = key != 0 ? call.merits.origin_of(key) : Origin{};
  const float angle = key != 0 && own_part == 0 ? call.boxes.raw_angle(image, origin) : 0;
  float parts[kLanesPerBox] = {key != 0 ? call.boxes.part(image, origin, own_part) : 0};
#pragma unroll
  for (int part = 1; part < kLanesPerBox; ++part) {
    parts[part] = __shfl_down_sync(kAllLanes, parts[0], part);
  }
  if (key == 0 || own_part != 0) return;
  const Box box = call.boxes.box(origin, parts, angle);
  const auto shape = Measure::shape_of(box, call.boxes.rotated);
  const Bounds core = Measure::core(shape, Measure::spread(call.rules.overlap_limit()));
  store(Candidate{key, box, 0},
        Contender<Measure>{core, shape, call.rules.group_of(origin.label), rank});
}

}  // namespace boxforge
