// Decode + NMS on the CPU: one thread for each image.
#include "core/decode_nms.hpp"

#include <algorithm>
#include <functional>

#include "cpu/parallel.hpp"

namespace boxforge {
namespace {

constexpr int kTileCells = 512;

// Appends a key for each cell whose best logit passes. Only those cells' classes are looked up.
template <class Element>
Key* collect_level(const DflHead& head, const Level& level, int image, float threshold, Key* end) {
  const Map& map = level.classes;
  for (int first = 0; first < level.cells; first += kTileCells) {
    const int count = std::min(kTileCells, level.cells - first);
    const Element* tile = map.at<Element>(image, 0, first);
    const auto logit = [&](int64_t label, int64_t cell) {
      return to_float(tile[label * map.channel_step + cell * map.cell_step]);
    };
    float best[kTileCells];
    std::fill_n(best, count, threshold);
    for (int label = 0; label < head.class_count; ++label) {
      for (int cell = 0; cell < count; ++cell) best[cell] = greater(logit(label, cell), best[cell]);
    }
    for (int cell = 0; cell < count; ++cell) {
      if (!(best[cell] > threshold)) continue;
      int label = 0;
      while (label + 1 < head.class_count && logit(label, cell) != best[cell]) ++label;
      *end++ = head.key_for(best[cell], level.first_anchor + first + cell, label);
    }
  }
  return end;
}

int collect(const DflHead& head, int image, float threshold, Key* keys) {
  Key* end = keys;
  for (int index = 0; index < head.level_count; ++index) {
    const Level& level = head.levels[index];
    end = level.classes.is_half ? collect_level<Half>(head, level, image, threshold, end)
                                : collect_level<float>(head, level, image, threshold, end);
  }
  return int(end - keys);
}

template <class Measure>
void process_image(const DecodeNmsCall& call, int image) {
  const auto& [head, rules, scratch, outputs] = call;
  Key* keys = scratch.keys_of(image);
  const int found = collect(head, image, rules.logit_threshold, keys);
  const int count = std::min(found, rules.max_candidates);
  std::nth_element(keys, keys + count, keys + found, std::greater<>());
  std::sort(keys, keys + count, std::greater<>());

  Shape* const suppressors = scratch.suppressors_of(image);
  Shape* suppressors_end = suppressors;
  int kept = 0;
  for (const Key* key = keys; key != keys + count && kept < rules.max_det; ++key) {
    const int anchor = head.anchor_of(*key);
    float sides[4];
    for (int side = 0; side < 4; ++side) sides[side] = head.distance(image, anchor, side);
    const Box box = head.box(image, anchor, sides[0], sides[1], sides[2], sides[3]);
    if (!is_finite(box)) continue;

    const Shape shape = shape_of<Measure>(box, head.rotated, head.label_of(*key), rules);
    const float threshold = rules.overlap_threshold;
    const bool keep = std::none_of(suppressors, suppressors_end, [&](const Shape& better) {
      return may_overlap(better.footprint, shape.footprint) &&
             Measure::between(better, shape) > threshold;
    });
    if (keep) outputs.write(image, kept++, head.detection(*key, box));
    const Suppression mode = rules.suppression;
    if (mode == Suppression::kFast || (mode == Suppression::kGreedy && keep)) {
      *suppressors_end++ = shape;
    }
  }
  for (int rank = kept; rank < rules.max_det; ++rank) outputs.write(image, rank, {});
  outputs.counts[image] = kept;
  outputs.overflow[image] = found - count;
}

}  // namespace

void launch_decode_nms(const DecodeNmsCall& call, void* /*stream*/) {
  with_measure(call.rules, call.head.rotated, [&](auto measure) {
    parallel_for(call.head.batch,
                 [&](int image) { process_image<decltype(measure)>(call, image); });
  });
}

}  // namespace boxforge
