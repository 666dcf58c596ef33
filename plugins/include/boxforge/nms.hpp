// What the CPU and CUDA suppression share: the rules, the scratch memory and the outputs.
#pragma once

#include "boxforge/candidates.hpp"
#include "boxforge/overlap.hpp"

namespace boxforge {

// In the order of the declarations' choices.
enum class Suppression { kGreedy, kFast, kNone };

struct NmsRules {
  float merit_threshold, overlap_threshold;
  // Where these are not null, they point at the thresholds to use in place of the two above.
  const float *score_input, *overlap_input;
  int max_det, max_candidates, max_per_class;
  Overlap overlap;
  Suppression suppression;
  bool class_agnostic, multi_label;

  BF_INLINE float merit_floor(const Merits& merits) const {
    return score_input ? merits.merit_for(*score_input) : merit_threshold;
  }

  // NaN suppresses nothing.
  BF_INLINE float overlap_limit() const {
    const float limit = overlap_input ? *overlap_input : overlap_threshold;
    return limit < 1 ? greater(limit, 0.0f) : 1.0f;
  }

  // It then looks past its max_det best candidates only to replace boxes that are not finite.
  bool is_top_k() const { return suppression == Suppression::kNone && !max_per_class; }

  BF_INLINE int group_of(int label) const { return class_agnostic ? 0 : label; }
};

// A box ready to be compared. Only boxes of one group suppress each other.
template <class Measure>
struct alignas(16) Contender {
  Bounds core;
  typename Measure::template Shape<float> shape;
  int32_t group, rank;
};

// The cheap test.
template <class Measure>
BF_INLINE bool may_overlap(const Contender<Measure>& a, const Contender<Measure>& b) {
  return meet(a.core, b.core) & (a.group == b.group);
}

// Scratch memory is counted in these, whatever the measure.
using LargestContender = Contender<RotatedIou>;

template <class Measure>
BF_INLINE Contender<Measure>* contenders_at(LargestContender* all, int64_t first) {
  static_assert(sizeof(Contender<Measure>) == sizeof(LargestContender));
  return reinterpret_cast<Contender<Measure>*>(all + first);
}

struct Detection {
  Box box;
  float score;
  Origin origin;
};

struct DetectionOutputs {
  int32_t* counts;
  float* boxes;
  float* scores;
  int32_t* labels;
  int32_t* anchors;
  int32_t* overflow;
  int rows, box_columns;

  BF_INLINE void write(int image, int rank, const Detection& detection) const {
    const int64_t row = int64_t(image) * rows + rank;
    float* box = boxes + row * box_columns;
    for (int column = 0; column < 4; ++column) box[column] = detection.box.values[column];
    if (box_columns == 5) box[4] = detection.box.values[4];
    scores[row] = detection.score;
    labels[row] = detection.origin.label;
    anchors[row] = detection.origin.anchor;
  }
};

// Scratch memory, for all images.
struct NmsScratch {
  int32_t* counts;
  int32_t* class_counts;
  Key* keys;
  LargestContender* suppressors;
  int class_counts_per_image, keys_per_image, suppressors_per_image;

  BF_INLINE int32_t* class_counts_of(int image) const {
    return class_counts + int64_t(image) * class_counts_per_image;
  }

  BF_INLINE Key* keys_of(int image) const { return keys + int64_t(image) * keys_per_image; }

  template <class Measure>
  BF_INLINE Contender<Measure>* suppressors_of(int image) const {
    return contenders_at<Measure>(suppressors, int64_t(image) * suppressors_per_image);
  }
};

// All of a call but its boxes.
struct NmsCall {
  Merits merits;
  NmsRules rules;
  NmsScratch scratch;
  DetectionOutputs outputs;
};

}  // namespace boxforge
