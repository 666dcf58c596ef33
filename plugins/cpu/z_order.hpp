// Orders boxes along a Z curve, so that neighbours in the list are neighbours in the image.
#pragma once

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

// The low half of each key in `order` is an index into `places`; the high half is overwritten.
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

}  // namespace boxforge
