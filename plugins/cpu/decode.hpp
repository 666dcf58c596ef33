// Fetches the boxes of a list of candidates.
#pragma once

#include <algorithm>

#include "boxforge/box_sources.hpp"
#include "cpu/lanes.hpp"

namespace boxforge {

template <class Boxes>
void decode_singly(const Boxes& source, const Merits& merits, int image, const Key* keys, int count,
                   Box* boxes) {
  for (int rank = 0; rank < count; ++rank) {
    const auto site = source.site_of(image, merits.origin_of(keys[rank]));
    float parts[4];
    for (int part = 0; part < 4; ++part) parts[part] = source.part(site, part);
    boxes[rank] = source.box(site, parts, source.raw_angle(site));
  }
}

inline void decode(const GivenBoxes& source, const Merits& merits, int image, const Key* keys,
                   int count, Box* boxes) {
  decode_singly(source, merits, image, keys, count, boxes);
}

// Distributions take a candidate for each lane, so that their exponentials are shared.
inline void decode(const HeadBoxes& source, const Merits& merits, int image, const Key* keys,
                   int count, Box* boxes) {
  if (source.bins == 1) return decode_singly(source, merits, image, keys, count, boxes);
  for (int first = 0; first < count; first += kLanes) {
    const int used = std::min(count - first, kLanes), bins = source.bins;
    HeadBoxes::Site sites[kLanes];
    const Map* maps[kLanes];
    int64_t starts[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      sites[lane] = source.site_of(image, merits.origin_of(keys[first + std::min(lane, used - 1)]));
      maps[lane] = &sites[lane].level->parts;
      starts[lane] = maps[lane]->offset(image, sites[lane].spot);
    }

    float parts[kLanes][4];
    for (int side = 0; side < 4; ++side) {
      float logits[HeadBoxes::kMaxBins][kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const Floats values = maps[lane]->values;
        const int64_t step = maps[lane]->channel_step, start = starts[lane] + side * bins * step;
        for (int bin = 0; bin < bins; ++bin) logits[bin][lane] = values[start + bin * step];
      }
      Lanes peak = -INFINITY, total = 0.0f, moment = 0.0f;
      for (int bin = 0; bin < bins; ++bin) peak = greater(Lanes::load(logits[bin]), peak);
      for (int bin = 0; bin < bins; ++bin) {
        const Lanes weight = exp_minus_one(Lanes::load(logits[bin]) - peak) + 1.0f;
        total = total + weight;
        moment = moment + weight * source.value_of(bin);
      }
      const Lanes distances = moment / total;
      for (int lane = 0; lane < used; ++lane) parts[lane][side] = distances[lane];
    }
    for (int lane = 0; lane < used; ++lane) {
      boxes[first + lane] = source.box(sites[lane], parts[lane], source.raw_angle(sites[lane]));
    }
  }
}

}  // namespace boxforge
