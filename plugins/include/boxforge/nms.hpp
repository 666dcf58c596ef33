// What the CPU and CUDA suppression share: the order of candidates, the rules and the outputs.
#pragma once

#include "boxforge/overlap.hpp"

namespace boxforge {

// A candidate. Keys are unique and never 0; a greater one has a greater logit or a lower index.
using Key = unsigned long long;

BF_INLINE Key make_key(float logit, uint32_t index) {
  const uint32_t bits = bit_cast<uint32_t>(logit + 0.0f);  // Adding zero makes -0 tie with +0.
  const uint32_t ordered = bits & 0x80000000u ? ~bits : bits | 0x80000000u;
  return Key(ordered) << 32 | ~index;
}

BF_INLINE uint32_t index_of(Key key) { return ~uint32_t(key); }

BF_INLINE float logit_of(Key key) {
  const uint32_t ordered = uint32_t(key >> 32);
  return bit_cast<float>(ordered & 0x80000000u ? ordered & 0x7fffffffu : ~ordered);
}

// In the order of the declaration's choices.
enum class Overlap { kIou, kProbIou };
enum class Suppression { kGreedy, kFast, kNone };

struct NmsRules {
  float logit_threshold;
  float overlap_threshold;
  int max_det, max_candidates;
  Overlap overlap;
  Suppression suppression;
  bool class_agnostic;
};

// Calls `use` with the measure that the rules ask for.
template <class Use>
void with_measure(const NmsRules& rules, bool rotated, Use use) {
  if (rules.overlap == Overlap::kProbIou) return use(ProbIou{});
  if (rotated) return use(RotatedIou{});
  use(UprightIou{});
}

BF_INLINE bool is_finite(const Box& box) {
  return is_finite(box.values[0] + box.values[1] + box.values[2] + box.values[3] + box.values[4]);
}

// A box that is not finite gets a NaN reach, so that it meets nothing.
template <class Measure>
BF_INLINE Shape shape_of(const Box& box, bool rotated, int label, const NmsRules& rules) {
  const float* v = box.values;
  Shape shape = rotated ? Shape{{v[0], v[1], 0, 0}, v[2] / 2, v[3] / 2, direction_of(v[4])}
                        : Shape{{(v[0] + v[2]) / 2, (v[1] + v[3]) / 2, 0, 0},
                                (v[2] - v[0]) / 2,
                                (v[3] - v[1]) / 2,
                                {1, 0}};
  shape.footprint.reach =
      is_finite(box) ? Measure::reach(shape.half_w, shape.half_h, rules.overlap_threshold) : NAN;
  shape.footprint.group = rules.class_agnostic ? 0 : label;
  return shape;
}

struct Detection {
  Box box;
  float score;
  int32_t label, anchor;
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
    labels[row] = detection.label;
    anchors[row] = detection.anchor;
  }
};

// Scratch memory, for all images.
struct NmsScratch {
  int32_t* counts;
  Key* keys;
  Shape* suppressors;
  int keys_per_image, suppressors_per_image;

  BF_INLINE Key* keys_of(int image) const { return keys + int64_t(image) * keys_per_image; }
  BF_INLINE Shape* suppressors_of(int image) const {
    return suppressors + int64_t(image) * suppressors_per_image;
  }
};

}  // namespace boxforge
