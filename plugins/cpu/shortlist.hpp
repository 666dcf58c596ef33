// Keeps the best of the keys that it is offered, so that a flood of them is never stored.
#pragma once

#include <algorithm>
#include <functional>

#include "boxforge/candidates.hpp"

namespace boxforge {

// It holds every key above a bar, which rises as long as `depth` keys stay above it.
class Shortlist {
 public:
  // `keys` must have room for all that are offered.
  Shortlist(Key* keys, int depth) : keys_(keys), depth_(depth), most_(2 * depth + 1024) {}

  Key* keys() const { return keys_; }
  int size() const { return size_; }
  int offered() const { return size_ + turned_away_; }

  // A lower merit need only be counted, by `turn_away`.
  float least_merit() const { return least_merit_; }
  void turn_away(int count) { turned_away_ += count; }

  BF_INLINE void offer(Key key) {
    if (key < bar_) return turn_away(1);
    keys_[size_++] = key;
    if (size_ == most_) raise_bar();
  }

 private:
  __attribute__((noinline)) void raise_bar() {
    std::nth_element(keys_, keys_ + depth_ - 1, keys_ + size_, std::greater<>());
    bar_ = keys_[depth_ - 1];
    least_merit_ = merit_of(bar_);
    turn_away(size_ - depth_);
    size_ = depth_;
  }

  Key* const keys_;
  const int depth_, most_;
  int size_ = 0, turned_away_ = 0;
  Key bar_ = 0;
  float least_merit_ = -INFINITY;
};

}  // namespace boxforge
