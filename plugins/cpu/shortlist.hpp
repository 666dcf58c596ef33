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
  Shortlist(Key* keys, int depth) : keys_(keys), end_(keys), depth_(depth) {}

  Key* keys() const { return keys_; }
  int size() const { return int(end_ - keys_); }
  int offered() const { return size() + turned_away_; }

  bool has_bar() const { return bar_ != 0; }
  // A lower merit need only be counted, by `turn_away`.
  float least_merit() const { return merit_of(bar_); }
  void turn_away(int count) { turned_away_ += count; }

  BF_INLINE void offer(Key key) {
    if (key < bar_) return turn_away(1);
    *end_++ = key;
  }

  // To be called now and then. It waits until most keys can go, or it would cost more than it
  // saves.
  void trim() {
    if (size() < 8 * depth_ + 1024) return;
    std::nth_element(keys_, keys_ + depth_ - 1, end_, std::greater<>());
    bar_ = keys_[depth_ - 1];
    turn_away(size() - depth_);
    end_ = keys_ + depth_;
  }

 private:
  Key* const keys_;
  Key* end_;
  const int depth_;
  int turned_away_ = 0;
  Key bar_ = 0;
};

}  // namespace boxforge
