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

// A merit for each anchor and class: its score, or the logit of its score.
struct Merits {
  struct Level {
    Map map;
    int first_anchor, cells;
  };

  Level levels[kMaxLevels];
  int level_count, batch, anchors, class_count;
  bool are_logits;

  BF_INLINE Key key_for(float merit, int anchor, int label) const {
    return make_key(merit, uint32_t(anchor) * uint32_t(class_count) + uint32_t(label));
  }

  BF_INLINE Origin origin_of(Key key) const {
    return {int(index_of(key) / uint32_t(class_count)), int(index_of(key) % uint32_t(class_count))};
  }

  BF_INLINE float score_of(Key key) const {
    return are_logits ? sigmoid(merit_of(key)) : merit_of(key);
  }

  // An infinite logit is a score of 1, but an infinite score is no score.
  BF_INLINE float highest() const { return are_logits ? INFINITY : FLT_MAX; }

  // Nothing exceeds the result for NaN.
  BF_INLINE float merit_for(float score) const {
    if (!are_logits) return score;
    return score <= 0 ? -INFINITY : score < 1 ? logf(score / (1 - score)) : INFINITY;
  }
};

}  // namespace boxforge
