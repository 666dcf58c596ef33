// Fetches the boxes of a list of candidates.
#pragma once

#include <algorithm>

#include "boxforge/box_sources.hpp"
#include "cpu/lanes.hpp"

namespace boxforge {

inline void decode(const GivenBoxes& source, const Merits& merits, int image, const Key* keys,
                   int count, Box* boxes) {
  for (int rank = 0; rank < count; ++rank) {
    const Origin origin = merits.origin_of(keys[rank]);
    float parts[4];
    for (int part = 0; part < 4; ++part) parts[part] = source.part(image, origin, part);
    boxes[rank] = source.box(image, origin, parts);
  }
}

// A candidate for each lane, so that their exponentials are shared.
inline void decode(const DflBoxes& source, const Merits& merits, int image, const Key* keys,
                   int count, Box* boxes) {
  for (int first = 0; first < count; first += kLanes) {
    const int used = std::min(count - first, kLanes), bins = source.bins;
    Origin origins[kLanes];
    for (int lane = 0; lane < used; ++lane) origins[lane] = merits.origin_of(keys[first + lane]);

    float parts[kLanes][4];
    for (int side = 0; side < 4; ++side) {
      float logits[DflBoxes::kMaxBins][kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int anchor = origins[std::min(lane, used - 1)].anchor;
        const DflBoxes::Level& level = source.level_of(anchor);
        const Map map = level.sides;
        const int64_t start = map.offset(image, side * bins, anchor - level.first_anchor);
        for (int bin = 0; bin < bins; ++bin) {
          logits[bin][lane] = map.values[start + int64_t(bin) * map.channel_step];
        }
      }
      Lanes peak = -INFINITY, total = 0.0f, moment = 0.0f;
      for (int bin = 0; bin < bins; ++bin) peak = greater(Lanes::load(logits[bin]), peak);
      for (int bin = 0; bin < bins; ++bin) {
        const Lanes weight = exp_minus_one(Lanes::load(logits[bin]) - peak) + 1.0f;
        total = total + weight;
        moment = moment + weight * float(bin);
      }
      const Lanes distances = moment / total;
      for (int lane = 0; lane < used; ++lane) parts[lane][side] = distances[lane];
    }
    for (int lane = 0; lane < used; ++lane) {
      boxes[first + lane] = source.box(image, origins[lane], parts[lane]);
    }
  }
}

}  // namespace boxforge
