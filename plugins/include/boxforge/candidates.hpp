// Scores, and the keys that put candidates in order.
#pragma once

#include <float.h>

#include "boxforge/tensors.hpp"

namespace boxforge {

// A candidate. Keys are unique and never 0; a greater one has a greater merit or a lower index.
using Key = unsigned long long;

BF_INLINE Key make_key(float merit, uint32_t index) {
  const uint32_t bits = bit_cast<uint32_t>(merit + 0.0f);  // Adding zero makes -0 tie with +0.
  const uint32_t ordered = bits & 0x80000000u ? ~bits : bits | 0x80000000u;
  return Key(ordered) << 32 | ~index;
}

BF_INLINE uint32_t index_of(Key key) { return ~uint32_t(key); }

BF_INLINE float merit_of(Key key) {
  const uint32_t ordered = uint32_t(key >> 32);
  return bit_cast<float>(ordered & 0x80000000u ? ordered & 0x7fffffffu : ~ordered);
}

struct Origin {
  int anchor, label;
};

constexpr int kMaxLevels = 8;

// Nothing exceeds the result for NaN.
BF_INLINE float logit_of(float score) {
  return score <= 0 ? -INFINITY : score < 1 ? logf(score / (1 - score)) : INFINITY;
}

// What one anchor's objectness means for its class logits: only those above `floor` can pass.
struct Gate {
  float floor, objectness;

  BF_INLINE bool is_open() const { return floor < INFINITY; }
};

// A value for each anchor and class: a score or a logit. The merit that orders candidates is that
// value itself, or with objectness the score that the two logits make.
struct Merits {
  struct Level {
    Map classes, objectness;
    AnchorRange anchors;
  };

  Level levels[kMaxLevels];
  int level_count, batch, anchors, class_count;
  bool are_logits, has_objectness;
  float score_power;

  BF_INLINE Key key_for(float merit, int anchor, int label) const {
    return make_key(merit, uint32_t(anchor) * uint32_t(class_count) + uint32_t(label));
  }

  BF_INLINE Origin origin_of(Key key) const {
    return {int(index_of(key) / uint32_t(class_count)), int(index_of(key) % uint32_t(class_count))};
  }

  BF_INLINE float score_of(Key key) const {
    return are_logits && !has_objectness ? sigmoid(merit_of(key)) : merit_of(key);
  }

  // An infinite logit is a score of 1, but an infinite score is no score.
  BF_INLINE float highest() const { return are_logits ? INFINITY : FLT_MAX; }

  // Nothing exceeds the result for NaN.
  BF_INLINE float merit_for(float score) const {
    if (has_objectness) return score < 0 ? 0 : score;
    return are_logits ? logit_of(score) : score;
  }

  // The rest are for heads with objectness.

  BF_INLINE float weighed(float class_logit, float objectness) const {
    const float product = sigmoid(class_logit) * objectness;
    return score_power == 1 ? product : powf(product, score_power);
  }

  // A little low, so that rounding never closes a gate on a score that would pass.
  BF_INLINE float least_product(float merit_floor) const {
    return 0.999f * (score_power == 1 ? merit_floor : powf(merit_floor, 1 / score_power));
  }

  static BF_INLINE Gate gate_for(float objectness_logit, float least_product) {
    const float objectness = sigmoid(objectness_logit);
    return {logit_of(least_product / objectness), objectness};
  }
};

}  // namespace boxforge
