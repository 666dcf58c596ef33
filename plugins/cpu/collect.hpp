// Lists one image's candidates. A first pass at the speed of memory finds the few cells that
// matter.
#pragma once

#include <algorithm>

#include "boxforge/nms.hpp"
#include "cpu/lanes.hpp"

namespace boxforge {

template <class Element>
class LevelScan {
 public:
  LevelScan(const NmsCall& call, const Merits::Level& level, int image, Key* end)
      : merits_(call.merits),
        level_(level),
        first_(level.map.at<Element>(image, 0, 0)),
        floor_(call.rules.merit_floor(call.merits)),
        highest_(call.merits.highest()),
        multi_label_(call.rules.multi_label),
        end_(end) {}

  // Appends the level's keys, and returns the new end.
  Key* run() {
    int cell = 0;
    if (level_.map.cell_step == 1) {
      while (level_.cells - cell >= kLanes) {
        const int packs = std::min((level_.cells - cell) / kLanes, kTilePacks);
        scan_planes(cell, packs);
        cell += packs * kLanes;
      }
    }
    for (; cell < level_.cells; ++cell) {
      if (may_pass(cell)) take_cell(cell);
    }
    return end_;
  }

 private:
  // Long runs keep the prefetcher ahead, and this many running maxima still fit the nearest cache.
  static constexpr int kTilePacks = 8192 / kLanes;

  const Element* at(int label, int cell) const {
    return first_ + level_.map.offset(0, label, cell);
  }

  void add(float merit, int cell, int label) {
    *end_++ = merits_.key_for(merit, level_.first_anchor + cell, label);
  }

  // NaN changes nothing. NEON's own maximum would let a signalling one wipe the peak out.
  static Lanes raised(Lanes peak, const Element* merits) {
    const Lanes merit = Lanes::load(merits);
    return merit.vector > peak.vector ? merit.vector : peak.vector;
  }

  void scan_planes(int first_cell, int packs) {
    Lanes peaks[kTilePacks];
    std::fill_n(peaks, packs, floor_);
    const int last = merits_.class_count - 1;
    for (int label = 0; label <= last; label += 4) {
      const Element* planes[4];
      for (int step = 0; step < 4; ++step) {
        planes[step] = at(std::min(label + step, last), first_cell);
      }
      for (int pack = 0; pack < packs; ++pack) {
        Lanes peak = peaks[pack];
        for (const Element* plane : planes) peak = raised(peak, plane + pack * kLanes);
        peaks[pack] = peak;
      }
    }
    for (int pack = 0; pack < packs; ++pack) {
      if (any(peaks[pack] > floor_)) take_pack(first_cell + pack * kLanes);
    }
  }

  void take_pack(int cell) {
    Lanes best = floor_, best_label = 0.0f;  // A float holds any label exactly.
    for (int label = 0; label < merits_.class_count; ++label) {
      const Lanes merit = Lanes::load(at(label, cell));
      const Mask passes = (merit > best) & (merit <= highest_);
      if (multi_label_) {
        for_each_bit(passes.bits(), [&](int lane) { add(merit[lane], cell + lane, label); });
      } else {
        best = select(passes, merit, best);
        best_label = select(passes, float(label), best_label);
      }
    }
    for_each_bit((best > floor_).bits(),
                 [&](int lane) { add(best[lane], cell + lane, int(best_label[lane])); });
  }

  bool may_pass(int cell) const {
    const int classes = merits_.class_count;
    if (level_.map.channel_step != 1 || classes < kLanes) return true;
    const Element* row = at(0, cell);
    Lanes peak = raised(floor_, row + classes - kLanes);
    for (int label = 0; label + kLanes < classes; label += kLanes) {
      peak = raised(peak, row + label);
    }
    return any(peak > floor_);
  }

  void take_cell(int cell) {
    float best = floor_;
    int best_label = -1;
    for (int label = 0; label < merits_.class_count; ++label) {
      const float merit = to_float(*at(label, cell));
      if (!(merit > best && merit <= highest_)) continue;
      if (multi_label_) {
        add(merit, cell, label);
      } else {
        best = merit, best_label = label;
      }
    }
    if (best_label >= 0) add(best, cell, best_label);
  }

  const Merits& merits_;
  const Merits::Level& level_;
  const Element* const first_;
  const float floor_, highest_;
  const bool multi_label_;
  Key* end_;
};

// Returns the number of keys.
inline int collect(const NmsCall& call, int image, Key* keys) {
  Key* end = keys;
  for (int index = 0; index < call.merits.level_count; ++index) {
    const Merits::Level& level = call.merits.levels[index];
    end = level.map.values.is_half ? LevelScan<Half>(call, level, image, end).run()
                                   : LevelScan<float>(call, level, image, end).run();
  }
  return int(end - keys);
}

}  // namespace boxforge
