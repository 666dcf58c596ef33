// Scalar helpers on their own.
#include "boxforge/boxforge.h"
#include "boxforge/overlap.hpp"

using namespace boxforge;

// Whether the cheap test lets each pair through at `threshold`.
extern "C" BF_API void probe_cores(const Box* a, const Box* b, int count, bool rotated,
                                   bool probiou, float threshold, bool* meeting) {
  with_measure(probiou ? Overlap::kProbIou : Overlap::kIou, rotated, [&](auto measure) {
    using Measure = decltype(measure);
    const auto core = [&](const Box& box) {
      return Measure::core(Measure::shape_of(box, rotated), Measure::spread(threshold));
    };
    for (int index = 0; index < count; ++index) {
      meeting[index] = meet(core(a[index]), core(b[index]));
    }
  });
}

extern "C" BF_API void probe_direction(const float* angles, int count,
                                       DirectionOf<float>* directions) {
  for (int index = 0; index < count; ++index) directions[index] = direction_of(angles[index]);
}

extern "C" BF_API void probe_half(const Half* halves, int count, float* floats) {
  for (int index = 0; index < count; ++index) floats[index] = to_float(halves[index]);
}
