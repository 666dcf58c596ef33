// Orders boxes so that neighbours in the list are those that could suppress each other.
#pragma once

#include "cpu/buffer.hpp"
#include "cpu/lanes.hpp"
#include "cpu/sort.hpp"

namespace boxforge {

using Point = VectorOf<float>;

// Twice the centre, within a range whose differences are finite.
inline Point place_of(const Box& box, bool rotated) {
  const float* v = box.values;
  const int opposite = rotated ? 0 : 2;
  return {clamp(v[0] + v[opposite], -1e37f, 1e37f), clamp(v[1] + v[1 + opposite], -1e37f, 1e37f)};
}

// The bits of a cell's number, with a zero between each two.
BF_INLINE IntVector spaced_bits(Lanes cell) {
  IntVector bits = __builtin_convertvector(cell.vector, IntVector);
  bits = (bits | bits << 8) & 0x00ff00ff;
  bits = (bits | bits << 4) & 0x0f0f0f0f;
  bits = (bits | bits << 2) & 0x33333333;
  return (bits | bits << 1) & 0x55555555;
}

// Along a Z curve. The low half of each key is an index into `places`; the high is overwritten.
inline void z_order(const Point* places, Key* order, Key* spare, int count) {
  const auto place = [&](int slot) { return places[uint32_t(order[std::min(slot, count - 1)])]; };
  Point low = place(0), high = low;
  for (int slot = 1; slot < count; ++slot) {
    const Point one = places[uint32_t(order[slot])];
    low = {lesser(low.x, one.x), lesser(low.y, one.y)};
    high = {greater(high.x, one.x), greater(high.y, one.y)};
  }
  const float span = greater(high.x - low.x, high.y - low.y);
  if (span < 1e-30f) return;

  const bool few = count < kFewKeys;
  const float scale = (few ? 255.5f : 2047.5f) / span;
  for (int first = 0; first < count; first += kLanes) {
    const Lanes x = Lanes::from([&](int lane) { return place(first + lane).x; });
    const Lanes y = Lanes::from([&](int lane) { return place(first + lane).y; });
    const IntVector code = spaced_bits((x - low.x) * scale) | spaced_bits((y - low.y) * scale) << 1;
    for (int lane = 0; lane < std::min(kLanes, count - first); ++lane) {
      order[first + lane] = Key(code[lane]) << 32 | uint32_t(order[first + lane]);
    }
  }
  few ? radix_sort<8, 2>(order, spare, count) : radix_sort<11, 2>(order, spare, count);

  // A stray box far away squeezes the rest into one cell, so a crowded cell is ordered again.
  constexpr int kCrowd = 32;
  const auto cell = [&](int slot) { return order[slot] >> 32; };
  for (int first = 0; first + kCrowd < count;) {
    int end = first + kCrowd;
    if (cell(first) == cell(end)) {
      while (end < count && cell(end) == cell(first)) ++end;
      z_order(places, order + first, spare, end - first);
    } else {
      while (cell(end - 1) == cell(end)) --end;
    }
    first = end;
  }
}

// The binary exponent of the longer side.
inline int size_exponent(const Box& box, bool rotated) {
  const float* v = box.values;
  const float side =
      rotated ? greater(v[2], v[3]) : greater(fabsf(v[2] - v[0]), fabsf(v[3] - v[1]));
  return bit_cast<uint32_t>(side) >> 23 & 0xff;
}

// By group, then by size, then by place: one large box in a pack of small ones would draw every
// search to it. The low half of each key in `order` becomes a box's index.
inline void arrange(const Box* boxes, const int32_t* groups, int count, bool rotated, Key* order,
                    Key* spare) {
  const auto places = uninitialised<Point>(count);
  int64_t exponents = 0;
  for (int index = 0; index < count; ++index) {
    places[index] = place_of(boxes[index], rotated);
    exponents += size_exponent(boxes[index], rotated);
  }
  // Sizes go in steps of 8 times, and those below 4 times the usual share the first step.
  const int usual = int((exponents + count / 2) / count);
  uint32_t differing = 0;
  for (int index = 0; index < count; ++index) {
    const int step = std::min(std::max(size_exponent(boxes[index], rotated) - usual, 0) / 3, 7);
    order[index] = Key(uint32_t(groups[index]) << 3 | step) << 32 | uint32_t(index);
    differing |= uint32_t((order[index] ^ order[0]) >> 32);
  }
  if (differing >> 16) {
    radix_sort<8, 4>(order, spare, count);
  } else if (differing) {
    radix_sort<8, 2>(order, spare, count);
  }
  for (int first = 0, end; first < count; first = end) {
    end = differing ? first + 1 : count;
    while (end < count && order[end] >> 32 == order[first] >> 32) ++end;
    if (end - first > 2 * kLanes) z_order(places.get(), order + first, spare, end - first);
  }
}

}  // namespace boxforge
