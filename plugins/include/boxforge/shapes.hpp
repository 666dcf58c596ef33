// The forms that a box takes between its tensor and a measure of overlap.
#pragma once

#include "boxforge/scalar.hpp"

namespace boxforge {

// As in a tensor: x1, y1, x2, y2 and 0, or cx, cy, w, h and angle.
template <class Real>
struct BoxOf {
  Real values[5];
};
using Box = BoxOf<float>;

template <class Real>
BF_INLINE auto is_finite(const BoxOf<Real>& box) {
  const Real* v = box.values;
  return zero_if_finite(v[0], v[1], v[2], v[3], v[4]) == 0.0f;
}

// An upright rectangle. One that is inside out holds nothing.
template <class Real>
struct BoundsOf {
  Real left, top, right, bottom;
};
using Bounds = BoundsOf<float>;

template <class Condition, class Real>
BF_INLINE BoundsOf<Real> empty_unless(Condition holds, const BoundsOf<Real>& bounds) {
  return {select(holds, bounds.left, INFINITY), select(holds, bounds.top, INFINITY),
          select(holds, bounds.right, -INFINITY), select(holds, bounds.bottom, -INFINITY)};
}

// Touching counts, since rounding may have closed a gap that was an overlap.
template <class Real>
BF_INLINE auto meet(const BoundsOf<Real>& a, const BoundsOf<Real>& b) {
  return (a.left <= b.right) & (b.left <= a.right) & (a.top <= b.bottom) & (b.top <= a.bottom);
}

// The corners may be those of either diagonal, in either order, as in ONNX.
template <class Real>
BF_INLINE BoundsOf<Real> corners_of(const BoxOf<Real>& box) {
  const Real* v = box.values;
  return {lesser(v[0], v[2]), lesser(v[1], v[3]), greater(v[0], v[2]), greater(v[1], v[3])};
}

template <class Real>
struct RectangleOf {
  Real x, y, half_w, half_h, cos, sin;
};
using Rectangle = RectangleOf<float>;

// One that is not finite, or has a side that is not positive, gets no area.
template <class Real>
BF_INLINE RectangleOf<Real> rectangle_of(Real x, Real y, Real w, Real h, DirectionOf<Real> axis) {
  const auto usable = lesser(w, h) > zero_if_finite(x, y, w, h, axis.cos, axis.sin);
  const auto kept = [&](Real value) { return select(usable, value, 0.0f); };
  return {kept(x), kept(y), kept(w * 0.5f), kept(h * 0.5f), kept(axis.cos), kept(axis.sin)};
}

template <class Real>
BF_INLINE RectangleOf<Real> rectangle_of(const BoxOf<Real>& box, bool rotated) {
  const Real* v = box.values;
  if (rotated) return rectangle_of(v[0], v[1], v[2], v[3], direction_of(v[4]));
  return rectangle_of((v[0] + v[2]) * 0.5f, (v[1] + v[3]) * 0.5f, magnitude(v[2] - v[0]),
                      magnitude(v[3] - v[1]), DirectionOf<Real>{1.0f, 0.0f});
}

template <class Real>
struct VectorOf {
  Real x, y;
};

// `in_frame` would leave such a pair a tiny angle, which a long box makes large.
template <class Real>
BF_INLINE auto same_angle(const RectangleOf<Real>& a, const RectangleOf<Real>& b) {
  return (a.cos == b.cos) & (a.sin == b.sin);
}

// (x, y) along the sides of `frame`.
template <class Real>
BF_INLINE VectorOf<Real> in_frame(const RectangleOf<Real>& frame, Real x, Real y) {
  return {x * frame.cos + y * frame.sin, y * frame.cos - x * frame.sin};
}

}  // namespace boxforge
