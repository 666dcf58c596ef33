// Finds the packs of boxes near a given one. A node has a child in each SIMD lane.
#pragma once

#include <algorithm>

#include "boxforge/shapes.hpp"
#include "cpu/buffer.hpp"
#include "cpu/lanes.hpp"

namespace boxforge {

// What a box, or all the boxes below a node, can suppress or be suppressed by.
struct Span {
  BoundsOf<Lanes> bounds;
  IntVector first_group, last_group;
};

class BoxTree {
 public:
  // `span_of(leaf)` describes each box in a leaf. There is at least one leaf.
  template <class SpanOf>
  BoxTree(int leaves, SpanOf span_of) {
    int total = 0, size = leaves;
    do {
      level_starts_[levels_++] = total;
      total += size = packs_for(size);
    } while (size > 1);
    nodes_ = uninitialised<Span>(total);
    children_ = std::make_unique<unsigned[]>(total);

    size = leaves;
    for (int level = 0; level < levels_; ++level, size = packs_for(size)) {
      const int start = level_starts_[level];
      nodes_[start + (size - 1) / kLanes] = {{INFINITY, INFINITY, -INFINITY, -INFINITY},
                                             IntVector{} + INT32_MAX,
                                             IntVector{} + INT32_MIN};
      for (int child = 0; child < size; ++child) {
        enclose(level == 0 ? span_of(child) : nodes_[level_starts_[level - 1] + child],
                nodes_[start + child / kLanes], child % kLanes);
        children_[start + child / kLanes] |= 1u << child % kLanes;
      }
    }
  }

  // No later search finds this leaf, or enters a node that has no other.
  void remove(unsigned leaf) {
    for (int level = 0; level < levels_; ++level, leaf /= kLanes) {
      if (children_[level_starts_[level] + leaf / kLanes] &= ~(1u << leaf % kLanes)) return;
    }
  }

  template <class Visit>
  BF_INLINE void for_each_leaf_meeting(const BoundsOf<Lanes>& bounds, int group, Visit visit) {
    struct Place {
      int level, node;
    } waiting[kMaxDepth * kLanes];
    waiting[0] = {levels_ - 1, 0};
    for (int count = 1; count > 0;) {
      const Place place = waiting[--count];
      const int index = level_starts_[place.level] + place.node, first = place.node * kLanes;
      const Span& node = nodes_[index];
      const Mask in_group = {(node.first_group <= group) & (group <= node.last_group)};
      const unsigned found = (meet(node.bounds, bounds) & in_group).bits() & children_[index];
      if (place.level == 0) {
        for_each_bit(found, [&](int lane) { visit(first + lane); });
      } else {
        for_each_bit(found, [&](int lane) { waiting[count++] = {place.level - 1, first + lane}; });
      }
    }
  }

 private:
  static constexpr int kMaxDepth = 16;

  static void enclose(const Span& child, Span& parent, int lane) {
    const BoundsOf<Lanes>& each = child.bounds;
    Bounds all = lane_of(each, 0);
    int32_t first_group = child.first_group[0], last_group = child.last_group[0];
    for (int other = 1; other < kLanes; ++other) {
      first_group = std::min<int32_t>(first_group, child.first_group[other]);
      last_group = std::max<int32_t>(last_group, child.last_group[other]);
      all = {lesser(all.left, each.left[other]), lesser(all.top, each.top[other]),
             greater(all.right, each.right[other]), greater(all.bottom, each.bottom[other])};
    }
    parent.bounds.left.vector[lane] = all.left;
    parent.bounds.top.vector[lane] = all.top;
    parent.bounds.right.vector[lane] = all.right;
    parent.bounds.bottom.vector[lane] = all.bottom;
    parent.first_group[lane] = first_group;
    parent.last_group[lane] = last_group;
  }

  Buffer<Span> nodes_;
  Buffer<unsigned> children_;
  int level_starts_[kMaxDepth], levels_ = 0;
};

}  // namespace boxforge
