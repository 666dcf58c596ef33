// Lists one image's candidates. A first pass at the speed of memory finds the few cells that
// matter: over the objectness if there is any, and otherwise over the classes.
#pragma once

#include <algorithm>

#include "boxforge/nms.hpp"
#include "cpu/lanes.hpp"
#include "cpu/shortlist.hpp"

namespace boxforge {

// The cells of one slot of one level. `Element` is the type of the class values.
template <class Element>
class SlotScan {
 public:
  SlotScan(const NmsCall& call, const Merits::Level& level, int image, int slot, Shortlist& list)
      : merits_(call.merits),
        map_(level.classes),
        objectness_(level.objectness),
        first_(map_.at<Element>(image, {slot, 0})),
        first_objectness_(objectness_.offset(image, {slot, 0})),
        cells_(level.anchors.cells),
        first_anchor_(level.anchors.first + slot * cells_),
        floor_(call.rules.merit_floor(call.merits)),
        highest_(call.merits.highest()),
        multi_label_(call.rules.multi_label),
        list_(list) {}

  void run() {
    if (!merits_.has_objectness) return scan_classes();
    objectness_.values.is_half ? scan_objectness<Half>() : scan_objectness<float>();
  }

 private:
  // Long runs keep the prefetcher ahead, and this many running maxima still fit the nearest cache.
  static constexpr int kTilePacks = 8192 / kLanes;

  const Element* at(int label, int cell) const {
    return first_ + int64_t(label) * map_.channel_step + int64_t(cell) * map_.cell_step;
  }

  BF_INLINE void add(float value, float objectness, int cell, int label) {
    const float merit = merits_.has_objectness ? merits_.weighed(value, objectness) : value;
    if (merit > floor_) list_.offer(merits_.key_for(merit, first_anchor_ + cell, label));
  }

  // NaN changes nothing. NEON's own maximum would let a signalling one wipe the peak out.
  static Lanes raised(Lanes peak, const Element* values) {
    const Lanes value = Lanes::load(values);
    return value.vector > peak.vector ? value.vector : peak.vector;
  }

  void scan_classes() {
    int cell = 0;
    while (map_.cell_step == 1 && cells_ - cell >= kLanes) {
      const int packs = std::min((cells_ - cell) / kLanes, kTilePacks);
      scan_planes(cell, packs);
      cell += packs * kLanes;
    }
    for (; cell < cells_; ++cell) take_cell(cell, {floor_, 1});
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
      if (any(peaks[pack] > floor_)) take_pack(first_cell + pack * kLanes, floor_, 1.0f);
    }
  }

  template <class Logit>
  void scan_objectness() {
    const Logit* logits = static_cast<const Logit*>(objectness_.values.data) + first_objectness_;
    const float least_product = merits_.least_product(floor_);
    const float hopeless = logit_of(least_product);  // Even with a class that is certain.
    const bool planar = map_.cell_step == 1 && objectness_.cell_step == 1;
    int cell = 0;
    for (; planar && cells_ - cell >= kLanes; cell += kLanes) {
      const Lanes pack = Lanes::load(logits + cell);
      const unsigned hopeful = (pack > hopeless).bits();
      if (!hopeful) continue;
      Lanes floors = INFINITY, objectness = 0.0f;
      for_each_bit(hopeful, [&](int lane) {
        const Gate gate = Merits::gate_for(pack[lane], least_product);
        floors.vector[lane] = gate.floor;
        objectness.vector[lane] = gate.objectness;
      });
      take_pack(cell, floors, objectness);
    }
    for (; cell < cells_; ++cell) {
      const float logit = to_float(logits[int64_t(cell) * objectness_.cell_step]);
      if (logit > hopeless) take_cell(cell, Merits::gate_for(logit, least_product));
    }
  }

  void take_pack(int cell, Lanes floors, Lanes objectness) {
    if (multi_label_) return take_every_class(cell, floors, objectness);
    Lanes best = floors, best_label = 0.0f;  // A float holds any label exactly.
    for (int label = 0; label < merits_.class_count; ++label) {
      const Lanes value = Lanes::load(at(label, cell));
      const Mask passes = (value > best) & (value <= highest_);
      best = select(passes, value, best);
      best_label = select(passes, float(label), best_label);
    }
    for_each_bit((best > floors).bits(), [&](int lane) {
      add(best[lane], objectness[lane], cell + lane, int(best_label[lane]));
    });
  }

  // `visit(passing, values, label)` gets each class's values, and the lanes above `floors`.
  template <class Visit>
  BF_INLINE void for_each_class(int cell, Lanes floors, Visit visit) const {
    for (int label = 0; label < merits_.class_count; ++label) {
      const Lanes values = Lanes::load(at(label, cell));
      visit((values > floors) & (values <= highest_), values, label);
    }
  }

  void take_every_class(int cell, Lanes floors, Lanes objectness) {
    list_.trim();
    if (merits_.has_objectness) {
      return for_each_class(cell, floors, [&](Mask passing, Lanes logits, int label) {
        for_each_bit(passing.bits(),
                     [&](int lane) { add(logits[lane], objectness[lane], cell + lane, label); });
      });
    }
    const bool has_bar = list_.has_bar();
    const Lanes least = list_.least_merit();
    for_each_class(cell, floors, [&](Mask passing, Lanes merits, int label) {
      const unsigned too_low = has_bar ? (passing & (merits < least)).bits() : 0;
      if (has_bar) list_.turn_away(__builtin_popcount(too_low));
      for_each_bit(passing.bits() ^ too_low, [&](int lane) {
        list_.offer(merits_.key_for(merits[lane], first_anchor_ + cell + lane, label));
      });
    });
  }

  bool may_pass(int cell, float floor) const {
    const int classes = merits_.class_count;
    if (map_.channel_step != 1 || classes < kLanes) return true;
    const Element* row = at(0, cell);
    Lanes peak = raised(floor, row + classes - kLanes);
    for (int label = 0; label + kLanes < classes; label += kLanes) {
      peak = raised(peak, row + label);
    }
    return any(peak > floor);
  }

  BF_INLINE void take_cell(int cell, Gate gate) {
    if (!may_pass(cell, gate.floor)) return;
    if (multi_label_) list_.trim();
    float best = gate.floor;
    int best_label = -1;
    for (int label = 0; label < merits_.class_count; ++label) {
      const float value = to_float(*at(label, cell));
      if (!(value > best && value <= highest_)) continue;
      if (multi_label_) {
        add(value, gate.objectness, cell, label);
      } else {
        best = value, best_label = label;
      }
    }
    if (best_label >= 0) add(best, gate.objectness, cell, best_label);
  }

  const Merits& merits_;
  const Map map_, objectness_;
  const Element* const first_;
  const int64_t first_objectness_;
  const int cells_, first_anchor_;
  const float floor_, highest_;
  const bool multi_label_;
  Shortlist& list_;
};

inline void collect(const NmsCall& call, int image, Shortlist& list) {
  for (int index = 0; index < call.merits.level_count; ++index) {
    const Merits::Level& level = call.merits.levels[index];
    for (int slot = 0; slot * level.anchors.cells < level.anchors.count; ++slot) {
      level.classes.values.is_half ? SlotScan<Half>(call, level, image, slot, list).run()
                                   : SlotScan<float>(call, level, image, slot, list).run();
    }
  }
}

}  // namespace boxforge
