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

// Channels for each cell of each image, in any layout. A cell of a grid is row * W + column.
struct Map {
  Floats values;
  int64_t image_step;
  int channel_step, cell_step;

  BF_INLINE int64_t offset(int image, int channel, int cell) const {
    return image * image_step + int64_t(channel) * channel_step + int64_t(cell) * cell_step;
  }

  template <class Element>
  BF_INLINE const Element* at(int image, int channel, int cell) const {
    return static_cast<const Element*>(values.data) + offset(image, channel, cell);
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
