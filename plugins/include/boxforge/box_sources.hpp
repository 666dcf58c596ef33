// Where NMS gets a candidate's box. Four calls of `part`, which may run side by side, feed `box`.
#pragma once

#include "boxforge/candidates.hpp"

namespace boxforge {

// Decoded boxes: [B, N, 4 or 5], or [B, N, C, 4 or 5] with one for each class.
struct GivenBoxes {
  Floats values;
  int64_t image_step, anchor_step;
  int class_step;
  bool rotated;

  BF_INLINE float part(int image, Origin origin, int column) const {
    return values[image * image_step + origin.anchor * anchor_step + origin.label * class_step +
                  column];
  }

  BF_INLINE Box box(int image, Origin origin, const float (&parts)[4]) const {
    return {{parts[0], parts[1], parts[2], parts[3], rotated ? part(image, origin, 4) : 0}};
  }
};

template <class Element>
BF_INLINE float mean_of_softmax(const Element* logits, int count, int64_t step) {
  float peak = -INFINITY, total = 0, moment = 0;
  for (int bin = 0; bin < count; ++bin) peak = greater(to_float(logits[bin * step]), peak);
  for (int bin = 0; bin < count; ++bin) {
    const float weight = expf(to_float(logits[bin * step]) - peak);
    total += weight;
    moment += weight * float(bin);
  }
  return moment / total;
}

// The raw maps of an anchor-free DFL head.
struct DflBoxes {
  static constexpr int kMaxBins = 256;  // As declared.

  struct Level {
    Map sides, angles;
    int first_anchor, width;
    float stride;
  };

  Level levels[kMaxLevels];
  int level_count, bins;
  float cell_offset, angle_scale, angle_offset;
  bool rotated;

  BF_INLINE const Level& level_of(int anchor) const {
    int index = level_count - 1;
    while (levels[index].first_anchor > anchor) --index;
    return levels[index];
  }

  // The distance in cells to the left, top, right or bottom side.
  BF_INLINE float part(int image, Origin origin, int side) const {
    const Level& level = level_of(origin.anchor);
    const Map& map = level.sides;
    const int cell = origin.anchor - level.first_anchor;
    return map.values.is_half
               ? mean_of_softmax(map.at<Half>(image, side * bins, cell), bins, map.channel_step)
               : mean_of_softmax(map.at<float>(image, side * bins, cell), bins, map.channel_step);
  }

  BF_INLINE Box box(int image, Origin origin, const float (&parts)[4]) const {
    const float left = parts[0], top = parts[1], right = parts[2], bottom = parts[3];
    const Level& level = level_of(origin.anchor);
    const int cell = origin.anchor - level.first_anchor;
    const float x = float(cell % level.width) + cell_offset;
    const float y = float(cell / level.width) + cell_offset;
    const float s = level.stride;
    if (!rotated) return {{(x - left) * s, (y - top) * s, (x + right) * s, (y + bottom) * s, 0}};

    const float logit = level.angles.values[level.angles.offset(image, 0, cell)];
    const float angle = sigmoid(logit) * angle_scale + angle_offset;
    const auto [cos, sin] = direction_of(angle);
    const float dx = (right - left) / 2, dy = (bottom - top) / 2;
    return {{(x + (dx * cos - dy * sin)) * s, (y + (dx * sin + dy * cos)) * s, (left + right) * s,
             (top + bottom) * s, angle}};
  }
};

}  // namespace boxforge
