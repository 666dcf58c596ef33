// Boxes and the measures of their overlap. See docs/architecture.md for the methods.
#pragma once

#include "boxforge/scalar.hpp"

namespace boxforge {

// The output columns: x1, y1, x2, y2, or cx, cy, w, h, angle.
struct Box {
  float values[5];
};

// Enough to rule most pairs out: boxes meet only within one group and their summed reach.
struct alignas(16) Footprint {
  float x, y, reach;
  int32_t group;
};

struct alignas(16) Shape {
  Footprint footprint;
  float half_w, half_h;
  Direction axis;
};

BF_INLINE bool may_overlap(Footprint a, Footprint b) {
  return (a.group == b.group) &
         (squared(b.x - a.x) + squared(b.y - a.y) < squared(a.reach + b.reach));
}

struct Vector {
  float x, y;
};

BF_INLINE Vector offset(const Shape& from, const Shape& to) {
  return {to.footprint.x - from.footprint.x, to.footprint.y - from.footprint.y};
}

BF_INLINE Vector in_frame(const Shape& frame, Vector v) {
  return {v.x * frame.axis.cos + v.y * frame.axis.sin, v.y * frame.axis.cos - v.x * frame.axis.sin};
}

BF_INLINE float over_union(float shared, const Shape& a, const Shape& b) {
  const float area_a = 4 * a.half_w * a.half_h, area_b = 4 * b.half_w * b.half_h;
  shared = lesser(shared, lesser(area_a, area_b));
  return shared > 0 ? lesser(shared / (area_a + area_b - shared), 1.0f) : 0.0f;
}

// Reaches are widened by this, so that rounding never rules out a pair that counts.
constexpr float kReachMargin = 1.001f;

struct ReachesItsCorners {
  static BF_INLINE float reach(float half_w, float half_h, float /*threshold*/) {
    return sqrtf(squared(half_w) + squared(half_h)) * kReachMargin;
  }
};

struct UprightIou : ReachesItsCorners {
  static BF_INLINE float between(const Shape& a, const Shape& b) {
    const Vector d = offset(a, b);
    const float w = clamp(a.half_w + b.half_w - fabsf(d.x), 0, 2 * lesser(a.half_w, b.half_w));
    const float h = clamp(a.half_h + b.half_h - fabsf(d.y), 0, 2 * lesser(a.half_h, b.half_h));
    return over_union(w * h, a, b);
  }
};

struct RotatedIou : ReachesItsCorners {
  static BF_INLINE float between(const Shape& a, const Shape& b) {
    const Vector centre = in_frame(a, offset(a, b));
    const Vector axis = in_frame(a, {b.axis.cos, b.axis.sin});
    const Vector u = {b.half_w * axis.x, b.half_w * axis.y};
    const Vector v = {-b.half_h * axis.y, b.half_h * axis.x};
    const float integral = edge_pair(a, centre, u, v) - edge_pair(a, centre, v, u);

    // The integral leaves rounding noise for disjoint boxes, which a threshold of 0 would see.
    const Vector back = in_frame(b, offset(a, b));
    const float cos = fabsf(axis.x), sin = fabsf(axis.y);
    const bool touching = (fabsf(centre.x) < a.half_w + fabsf(u.x) + fabsf(v.x)) &
                          (fabsf(centre.y) < a.half_h + fabsf(u.y) + fabsf(v.y)) &
                          (fabsf(back.x) < b.half_w + a.half_w * cos + a.half_h * sin) &
                          (fabsf(back.y) < b.half_h + a.half_w * sin + a.half_h * cos);
    return over_union(touching ? fabsf(integral) : 0.0f, a, b);
  }

 private:
  static BF_INLINE float guarded_reciprocal(float value) {
    return 1.0f / (fabsf(value) < 1e-30f ? 1e-30f : value);
  }

  // The integral of clamp(y) d clamp(x) along middle + t * along, for t from -1 to 1.
  static BF_INLINE float edge(const Shape& a, Vector middle, Vector along, Vector reciprocal) {
    const float x0 = (-a.half_w - middle.x) * reciprocal.x;
    const float x1 = (a.half_w - middle.x) * reciprocal.x;
    const float y0 = (-a.half_h - middle.y) * reciprocal.y;
    const float y1 = (a.half_h - middle.y) * reciprocal.y;
    const float enter = clamp(lesser(x0, x1), -1, 1), leave = clamp(greater(x0, x1), -1, 1);
    const float rise = clamp(lesser(y0, y1), enter, leave);
    const float top = clamp(greater(y0, y1), enter, leave);
    const auto height = [&](float t) { return clamp(middle.y + t * along.y, -a.half_h, a.half_h); };
    const float ramp = 0.5f * (height(rise) + height(top));
    return along.x *
           ((rise - enter) * height(enter) + (top - rise) * ramp + (leave - top) * height(leave));
  }

  // Two opposite edges, run in opposite directions.
  static BF_INLINE float edge_pair(const Shape& a, Vector centre, Vector along, Vector across) {
    const Vector reciprocal = {guarded_reciprocal(along.x), guarded_reciprocal(along.y)};
    return edge(a, {centre.x + across.x, centre.y + across.y}, along, reciprocal) -
           edge(a, {centre.x - across.x, centre.y - across.y}, along, reciprocal);
  }
};

struct ProbIou {
  // Passing the threshold bounds the Bhattacharyya distance, and so the distance in pixels.
  static BF_INLINE float reach(float half_w, float half_h, float threshold) {
    const float largest_distance = -logf(threshold * (2 - threshold)) + 1e-6f;
    return 2 * greater(half_w, half_h) * sqrtf(largest_distance * (1.0f / 3)) * kReachMargin;
  }

  // Written as sums of squares, so that nothing cancels for thin or nearly equal boxes.
  static BF_INLINE float between(const Shape& a, const Shape& b) {
    const Vector axis = in_frame(a, {b.axis.cos, b.axis.sin});
    const float area_a = a.half_w * a.half_h, area_b = b.half_w * b.half_h;
    const float matched = 4 * area_a * area_b;
    const float excess = squared(area_a - area_b) +
                         squared(axis.x * (a.half_w * b.half_h - b.half_w * a.half_h)) +
                         squared(axis.y * (a.half_w * b.half_w - a.half_h * b.half_h));
    const Vector d = offset(a, b);
    const float distance = 0.75f * (weighted(a, d) + weighted(b, d)) / (matched + excess) +
                           0.5f * log1pf(excess / matched);
    return matched > 0 && distance >= 0 ? 1 - sqrtf(-expm1f(-distance)) : 0.0f;
  }

 private:
  static BF_INLINE float weighted(const Shape& box, Vector d) {
    const Vector local = in_frame(box, d);
    return squared(local.x * box.half_h) + squared(local.y * box.half_w);
  }
};

}  // namespace boxforge
