// Suppression on the CPU. Each suppressor looks up the boxes near it, and strikes them out a SIMD
// pack at a time, so the time follows the number of near pairs and not of all pairs.
#pragma once

#include <optional>
#include <vector>

#include "boxforge/nms.hpp"
#include "cpu/arrange.hpp"
#include "cpu/box_tree.hpp"

namespace boxforge {

// The candidates of one round, packed by place. They are named by rank.
template <class Measure>
class Field {
 public:
  template <class GroupOf>
  Field(const Box* boxes, int count, bool rotated, float limit, GroupOf group_of, Key* spare)
      : limit_(limit),
        packs_(uninitialised<Pack>(packs_for(count))),
        standing_(uninitialised<unsigned>(packs_for(count))),
        slots_(uninitialised<int>(count)) {
    Key* order = spare + count;
    const auto groups = uninitialised<int32_t>(count);
    for (int rank = 0; rank < count; ++rank) groups[rank] = group_of(rank);
    arrange(boxes, groups.get(), count, rotated, order, spare);

    const float spread = Measure::spread(limit);
    for (int index = 0; index < packs_for(count); ++index) {
      const int first = index * kLanes, used = std::min(count - first, kLanes);
      Pack& pack = packs_[index];
      const Box* members[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int slot = first + std::min(lane, used - 1), rank = int(uint32_t(order[slot]));
        members[lane] = boxes + rank;
        slots_[rank] = slot;
        pack.groups[lane] = groups[rank];
      }
      BoxOf<Lanes> box;
      for (int column = 0; column < 5; ++column) {
        box.values[column] = Lanes::from([&](int lane) { return members[lane]->values[column]; });
      }
      pack.shapes = Measure::shape_of(box, rotated);
      pack.cores = Measure::core(pack.shapes, spread);
      standing_[index] = is_finite(box).bits() & ((1u << used) - 1);
    }
    tree_.emplace(packs_for(count), [&](int index) {
      return Span{packs_[index].cores, packs_[index].groups, packs_[index].groups};
    });
  }

  // Takes a candidate off the field, and says whether it was still standing.
  bool take(int rank) {
    const unsigned slot = slots_[rank], bit = 1u << slot % kLanes;
    if (!(standing_[slot / kLanes] & bit)) return false;
    take_off(slot / kLanes, bit);
    return true;
  }

  Contender<Measure> contender(int rank) const {
    const Pack& pack = packs_[slots_[rank] / kLanes];
    const int lane = slots_[rank] % kLanes;
    return {lane_of(pack.cores, lane), lane_of(pack.shapes, lane), pack.groups[lane], rank};
  }

  BF_INLINE void strike(const Contender<Measure>& better) {
    const BoundsOf<Lanes> core = in_every_lane(better.core);
    tree_->for_each_leaf_meeting(core, better.group, [&](int index) __attribute__((always_inline)) {
      const Pack& pack = packs_[index];
      const Mask near = meet(pack.cores, core) & Mask{pack.groups == better.group};
      if (!(near.bits() & standing_[index])) return;
      const Lanes overlaps = Measure::between(in_every_lane(better.shape), pack.shapes);
      take_off(index, (near & (overlaps > limit_)).bits());
    });
  }

 private:
  struct Pack {
    BoundsOf<Lanes> cores;
    IntVector groups;
    typename Measure::template Shape<Lanes> shapes;
  };

  BF_INLINE void take_off(int pack, unsigned lanes) {
    if ((standing_[pack] &= ~lanes) == 0) tree_->remove(pack);
  }

  const float limit_;
  Buffer<Pack> packs_;
  Buffer<unsigned> standing_;
  Buffer<int> slots_;
  std::optional<BoxTree> tree_;
};

// Calls `source.offer(key, box)` for each survivor, best first, until it returns false. `source`
// also has `rotated()`, `fetch(keys, count, boxes)` and `group(key)`. The work goes in rounds that
// grow, so that a crowded image is neither sorted nor decoded far beyond its last detection.
template <class Measure, class Source>
void suppress(Key* keys, int found, const NmsRules& rules, Source& source) {
  const int wanted = std::min(found, rules.max_candidates);
  const bool suppresses = rules.suppression != Suppression::kNone && rules.overlap_limit() < 1;
  const bool fast = rules.suppression == Suppression::kFast;
  std::vector<Contender<Measure>> suppressors;
  int64_t round_size = std::max<int64_t>(int64_t(rules.max_det) * 4, 1024);
  for (int seen = 0; seen < wanted; round_size *= 4) {
    const int count = int(std::min<int64_t>(round_size, wanted - seen));
    Key* const round = keys + seen;
    if (seen + count < found)
      std::nth_element(round, round + count, keys + found, std::greater<>());
    seen += count;

    const auto spare = uninitialised<Key>(2 * size_t(count));
    const auto boxes = uninitialised<Box>(count);
    sort_best_first(round, spare.get(), count);
    source.fetch(round, count, boxes.get());
    const auto group_of = [&](int rank) { return source.group(round[rank]); };
    Field<Measure> field(boxes.get(), count, source.rotated(), rules.overlap_limit(), group_of,
                         spare.get());

    for (const Contender<Measure>& earlier : suppressors) field.strike(earlier);
    const bool is_last = seen == wanted;
    if (!is_last) suppressors.reserve(seen);
    for (int rank = 0; rank < count; ++rank) {
      const bool survives = field.take(rank);
      if (survives && !source.offer(round[rank], boxes[rank])) return;
      if (!(suppresses && (fast || survives))) continue;
      const Contender<Measure> contender = field.contender(rank);
      field.strike(contender);
      if (!is_last) suppressors.push_back(contender);
    }
  }
}

}  // namespace boxforge
