// Reading tensors of either float type.
#pragma once

#include "boxforge/shapes.hpp"

namespace boxforge {

struct Floats {
  const void* data;
  bool is_half;

  BF_INLINE float operator[](int64_t index) const {
    return is_half ? to_float(static_cast<const Half*>(data)[index])
                   : static_cast<const float*>(data)[index];
  }
};

// An anchor within its level. A cell of a grid is row * W + column.
struct Spot {
  int slot, cell;
};

// The anchors of a level: slot by slot, then cell by cell.
struct AnchorRange {
  int first, count, cells;

  BF_INLINE Spot spot_of(int anchor) const {
    const int index = anchor - first, slot = index < cells ? 0 : index / cells;
    return {slot, index - slot * cells};
  }
};

// Channels for each anchor of each image, in any layout. They start at `first_channel` of a slot.
struct Map {
  Floats values;
  int64_t image_step;
  int channel_step, cell_step, slot_channels, first_channel;

  BF_INLINE int stored_channel(int slot, int channel) const {
    return slot * slot_channels + first_channel + channel;
  }

  BF_INLINE int64_t offset(int image, Spot spot, int channel = 0) const {
    return image * image_step + int64_t(stored_channel(spot.slot, channel)) * channel_step +
           int64_t(spot.cell) * cell_step;
  }

  template <class Element>
  BF_INLINE const Element* at(int image, Spot spot, int channel = 0) const {
    return static_cast<const Element*>(values.data) + offset(image, spot, channel);
  }

  BF_INLINE float read(int image, Spot spot, int channel = 0) const {
    return values[offset(image, spot, channel)];
  }
};

// [B, count, 5] with the angle in radians, or [B, count, 6] with its sine and cosine.
struct RotatedBoxes {
  Floats values;
  int count, columns;

  // `column(index)` gives that column of a box.
  template <class Column>
  BF_INLINE auto rectangle_from(Column column) const {
    using Real = decltype(column(0));
    DirectionOf<Real> axis;
    if (columns == 5) {
      axis = direction_of(column(4));
    } else {
      const Real sin = column(4), cos = column(5), length = square_root(sin * sin + cos * cos);
      axis = {cos / length, sin / length};
    }
    return rectangle_of(column(0), column(1), column(2), column(3), axis);
  }

  // Rows are counted through all images.
  BF_INLINE Rectangle rectangle(int64_t row) const {
    return rectangle_from([&](int column) { return values[row * columns + column]; });
  }

  // `gradient` is by cx, cy, w, h and angle; `result` has the shape of these boxes.
  BF_INLINE void write_gradient(int64_t row, const Box& gradient, float* result) const {
    float* out = result + row * columns;
    for (int column = 0; column < 5; ++column) out[column] = gradient.values[column];
    if (columns == 5) return;
    const float sin = values[row * columns + 4], cos = values[row * columns + 5];
    const float turn = gradient.values[4], scale = turn / (sin * sin + cos * cos);
    out[4] = turn == 0 ? 0 : scale * cos;
    out[5] = turn == 0 ? 0 : -scale * sin;
  }
};

}  // namespace boxforge
