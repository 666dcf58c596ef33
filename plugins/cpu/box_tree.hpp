// Finds the packs of boxes near a given one. A node has a child in each SIMD lane.
#pragma once

#include "boxforge/shapes.hpp"
#include "cpu/buffer.hpp"
#include "cpu/lanes.hpp"

namespace boxforge {

class BoxTree {
 public:
  // `bounds_of(leaf)` gives the bounds of each box in a leaf. There is at least one leaf.
  template <class LeafBounds>
  BoxTree(int leaves, LeafBounds bounds_of) {
    int total = 0, size = leaves;
    do {
      level_starts_[levels_++] = total;
      total += size = packs_for(size);
    } while (size > 1);
    nodes_ = uninitialised<BoundsOf<Lanes>>(total);

    size = leaves;
    for (int level = 0; level < levels_; ++level, size = packs_for(size)) {
      BoundsOf<Lanes>* parents = &nodes_[level_starts_[level]];
      parents[(size - 1) / kLanes] = {INFINITY, INFINITY, -INFINITY, -INFINITY};
      for (int child = 0; child < size; ++child) {
        enclose(level == 0 ? bounds_of(child) : nodes_[level_starts_[level - 1] + child],
                parents[child / kLanes], child % kLanes);
      }
    }
  }

  template <class Visit>
  BF_INLINE void for_each_leaf_meeting(const BoundsOf<Lanes>& bounds, Visit visit) const {
    struct Place {
      int level, node;
    } waiting[kMaxLevels * kLanes];
    waiting[0] = {levels_ - 1, 0};
    for (int count = 1; count > 0;) {
      const Place place = waiting[--count];
      const BoundsOf<Lanes>& node = nodes_[level_starts_[place.level] + place.node];
      // The first test keeps out an empty lane, which infinite bounds would meet.
      const unsigned children = ((node.left <= node.right) & meet(node, bounds)).bits();
      const int first = place.node * kLanes;
      if (place.level == 0) {
        for_each_bit(children, [&](int lane) { visit(first + lane); });
      } else {
        for_each_bit(children,
                     [&](int lane) { waiting[count++] = {place.level - 1, first + lane}; });
      }
    }
  }

 private:
  static constexpr int kMaxLevels = 16;

  static void enclose(const BoundsOf<Lanes>& child, BoundsOf<Lanes>& parent, int lane) {
    Bounds all = lane_of(child, 0);
    for (int other = 1; other < kLanes; ++other) {
      all = {lesser(all.left, child.left[other]), lesser(all.top, child.top[other]),
             greater(all.right, child.right[other]), greater(all.bottom, child.bottom[other])};
    }
    parent.left.vector[lane] = all.left;
    parent.top.vector[lane] = all.top;
    parent.right.vector[lane] = all.right;
    parent.bottom.vector[lane] = all.bottom;
  }

  Buffer<BoundsOf<Lanes>> nodes_;
  int level_starts_[kMaxLevels], levels_ = 0;
};

}  // namespace boxforge
