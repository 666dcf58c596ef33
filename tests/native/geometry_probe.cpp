// The shared geometry on its own, for pairs of boxes that no head would decode to.
#include "boxforge/boxforge.h"
#include "boxforge/nms.hpp"

using namespace boxforge;

// Writes each pair's overlap, or -1 where the cheap test rules it out at `threshold`.
extern "C" BF_API void probe_overlap(const Box* a, const Box* b, int count, bool probiou,
                                     float threshold, float* overlaps) {
  NmsRules rules{};
  rules.overlap = probiou ? Overlap::kProbIou : Overlap::kIou;
  rules.overlap_threshold = threshold;
  with_measure(rules, true, [&](auto measure) {
    using Measure = decltype(measure);
    for (int index = 0; index < count; ++index) {
      const Shape first = shape_of<Measure>(a[index], true, 0, rules);
      const Shape second = shape_of<Measure>(b[index], true, 0, rules);
      const bool near = may_overlap(first.footprint, second.footprint);
      overlaps[index] = near ? Measure::between(first, second) : -1;
    }
  });
}

extern "C" BF_API void probe_direction(const float* angles, int count, Direction* directions) {
  for (int index = 0; index < count; ++index) directions[index] = direction_of(angles[index]);
}

extern "C" BF_API void probe_half(const Half* halves, int count, float* floats) {
  for (int index = 0; index < count; ++index) floats[index] = to_float(halves[index]);
}
