// Sorting 64-bit keys without a comparison to mispredict.
#pragma once

#include <algorithm>
#include <functional>

#include "boxforge/candidates.hpp"

namespace boxforge {

// Below this many keys, wide digits would spend more on their counters than on the keys.
constexpr int kFewKeys = 4096;

// A stable sort, greatest first, by the `kDigits` digits from bit 32 up.
template <int kBits, int kDigits>
void radix_sort(Key* keys, Key* spare, int count) {
  constexpr int kBuckets = 1 << kBits;
  const auto digit_of = [](Key key, int place) { return (key >> (32 + place * kBits)) % kBuckets; };
  uint32_t starts[kDigits][kBuckets] = {};
  for (int index = 0; index < count; ++index) {
    for (int place = 0; place < kDigits; ++place) ++starts[place][digit_of(keys[index], place)];
  }
  uint32_t totals[kDigits] = {};
  for (int bucket = kBuckets - 1; bucket >= 0; --bucket) {
    for (int place = 0; place < kDigits; ++place) {
      const uint32_t size = starts[place][bucket];
      starts[place][bucket] = totals[place];
      totals[place] += size;
    }
  }
#pragma GCC unroll 4
  for (int place = 0; place < kDigits; ++place) {
    for (int index = 0; index < count; ++index) {
      spare[starts[place][digit_of(keys[index], place)]++] = keys[index];
    }
    std::swap(keys, spare);
  }
  if (kDigits % 2 != 0) std::copy_n(keys, count, spare);
}

inline void sort_best_first(Key* keys, Key* spare, int count) {
  if (count < 64) return std::sort(keys, keys + count, std::greater<>());
  count < kFewKeys ? radix_sort<8, 4>(keys, spare, count) : radix_sort<11, 3>(keys, spare, count);
  // Keys of equal merit are still in the order in which they came, which is mostly the right one.
  Key* const end = keys + count;
  for (Key* key = keys; (key = std::is_sorted_until(key, end, std::greater<>())) != end;) {
    const auto ties = [merit = *key >> 32](Key other) { return other >> 32 == merit; };
    Key* first = key;
    while (first != keys && ties(first[-1])) --first;
    key = std::find_if_not(key, end, ties);
    std::sort(first, key, std::greater<>());
  }
}

}  // namespace boxforge
