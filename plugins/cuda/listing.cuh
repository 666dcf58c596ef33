// One block writes an image's detections, in order, under the limits on their number.
#pragma once

#include "cuda/decode.cuh"

namespace boxforge {

struct ListingStorage {
  int labels[kBlockThreads];
  int warp_totals[kBlockWarps];
};

// Whether a survivor is within the limit for its class.
__device__ __forceinline__ bool has_room_in_class(const NmsCall& call, bool survives, int label,
                                                  ListingStorage& shared) {
  int32_t* class_counts = call.scratch.class_counts_of(int(blockIdx.x));
  const int place = block_counts(survives, shared.warp_totals).before;
  int ahead = survives ? class_counts[label] : call.rules.max_per_class;
  if (survives) shared.labels[place] = label;
  __syncthreads();
  if (ahead >= call.rules.max_per_class) return false;
  atomicAdd(&class_counts[label], 1);
#pragma unroll 8
  for (int other = 0; other < place; ++other) ahead += shared.labels[other] == label;
  return ahead < call.rules.max_per_class;
}

__device__ __forceinline__ void write_row(const NmsCall& call, int row, const Candidate& own) {
  if (row >= call.rules.max_det) return;
  const Merits& merits = call.merits;
  call.outputs.write(int(blockIdx.x), row,
                     {own.box, merits.score_of(own.key), merits.origin_of(own.key)});
}

// Each thread may offer a survivor, and their ranks rise with the threads. Returns the new number
// `listed`, which may pass max_det.
__device__ __forceinline__ int list_survivors(const NmsCall& call, bool survives,
                                              const Candidate& own, int listed,
                                              ListingStorage& shared) {
  if (call.rules.max_per_class) {
    const int label = survives ? call.merits.origin_of(own.key).label : 0;
    survives = has_room_in_class(call, survives, label, shared);
  }
  const Sums places = block_counts(survives, shared.warp_totals);
  if (survives) write_row(call, listed + places.before, own);
  return listed + places.total;
}

// The same where the first `count` threads have survivors.
__device__ __forceinline__ int list_first(const NmsCall& call, int count, const Candidate& own,
                                          int listed, ListingStorage& shared) {
  const int thread = int(threadIdx.x);
  if (call.rules.max_per_class) return list_survivors(call, thread < count, own, listed, shared);
  if (thread < count) write_row(call, listed + thread, own);
  return listed + count;
}

__device__ __forceinline__ void open_listing(const NmsCall& call) {
  int32_t* class_counts = call.scratch.class_counts_of(int(blockIdx.x));
  const int classes = call.scratch.class_counts_per_image;
#pragma unroll 1
  for (int label = int(threadIdx.x); label < classes; label += kBlockThreads) {
    class_counts[label] = 0;
  }
}

__device__ __forceinline__ void close_listing(const NmsCall& call, int listed, int found) {
  const int image = int(blockIdx.x), max_det = call.rules.max_det;
#pragma unroll 1
  for (int row = listed + int(threadIdx.x); row < max_det; row += kBlockThreads) {
    call.outputs.write(image, row, {});
  }
  if (threadIdx.x == 0) {
    call.outputs.counts[image] = lesser(listed, max_det);
    call.outputs.overflow[image] = greater(found - call.rules.max_candidates, 0);
  }
}

}  // namespace boxforge
