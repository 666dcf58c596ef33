// Reads and decodes the raw maps of an anchor-free DFL head.
#pragma once

#include "boxforge/nms.hpp"

namespace boxforge {

// A [B, C, H, W] tensor of either float type and either layout. A cell is row * W + column.
struct Map {
  const void* data;
  int64_t image_step;
  int channel_step, cell_step;
  bool is_half;

  template <class Element>
  BF_INLINE const Element* at(int image, int channel, int cell) const {
    return static_cast<const Element*>(data) + image * image_step +
           int64_t(channel) * channel_step + int64_t(cell) * cell_step;
  }

  BF_INLINE float load(int image, int channel, int cell) const {
    return is_half ? to_float(*at<Half>(image, channel, cell)) : *at<float>(image, channel, cell);
  }
};

struct Level {
  Map sides, classes, angles;
  int first_anchor, cells, width;
  float stride;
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

struct DflHead {
  static constexpr int kMaxLevels = 8;

  Level levels[kMaxLevels];
  int level_count, batch, anchors, class_count, bins;
  float cell_offset, angle_scale, angle_offset;
  bool rotated;

  BF_INLINE Key key_for(float logit, int anchor, int label) const {
    return make_key(logit, uint32_t(anchor) * uint32_t(class_count) + uint32_t(label));
  }
  BF_INLINE int anchor_of(Key key) const { return int(index_of(key) / uint32_t(class_count)); }
  BF_INLINE int label_of(Key key) const { return int(index_of(key) % uint32_t(class_count)); }

  BF_INLINE Detection detection(Key key, const Box& box) const {
    return {box, sigmoid(logit_of(key)), label_of(key), anchor_of(key)};
  }

  BF_INLINE const Level& level_of(int anchor) const {
    int index = level_count - 1;
    while (levels[index].first_anchor > anchor) --index;
    return levels[index];
  }

  // Sides are left, top, right and bottom. The distance is in cells.
  BF_INLINE float distance(int image, int anchor, int side) const {
    const Level& level = level_of(anchor);
    const Map& map = level.sides;
    const int cell = anchor - level.first_anchor;
    return map.is_half
               ? mean_of_softmax(map.at<Half>(image, side * bins, cell), bins, map.channel_step)
               : mean_of_softmax(map.at<float>(image, side * bins, cell), bins, map.channel_step);
  }

  BF_INLINE Box box(int image, int anchor, float left, float top, float right, float bottom) const {
    const Level& level = level_of(anchor);
    const int cell = anchor - level.first_anchor;
    const float x = float(cell % level.width) + cell_offset;
    const float y = float(cell / level.width) + cell_offset;
    const float s = level.stride;
    if (!rotated) return {{(x - left) * s, (y - top) * s, (x + right) * s, (y + bottom) * s, 0}};

    const float angle = sigmoid(level.angles.load(image, 0, cell)) * angle_scale + angle_offset;
    const Direction axis = direction_of(angle);
    const float dx = (right - left) / 2, dy = (bottom - top) / 2;
    return {{(x + (dx * axis.cos - dy * axis.sin)) * s, (y + (dx * axis.sin + dy * axis.cos)) * s,
             (left + right) * s, (top + bottom) * s, angle}};
  }
};

}  // namespace boxforge
