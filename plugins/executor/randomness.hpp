// The seeded choices: the order of blocks and threads, and poison.
#pragma once

#include <cstdint>
#include <cstring>

namespace cpu_executor {
namespace {

// SplitMix64.
struct Random {
  uint64_t state = 0;

  uint64_t next() {
    uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  unsigned below(size_t limit) { return unsigned((next() >> 32) * limit >> 32); }

  // With these bits set, no half or float in it is small enough to hide in a sum.
  uint64_t poison() { return next() | 0x4000400040004000; }

  void poison(char* bytes, size_t size) {
    uint64_t word = poison();
    for (; size >= sizeof word; bytes += sizeof word, size -= sizeof word, word = poison()) {
      std::memcpy(bytes, &word, sizeof word);
    }
    std::memcpy(bytes, &word, size);
  }
};

// Visits each number below `count` once, in a shuffled order that takes no memory.
template <class Visit>
void visit_shuffled(uint64_t count, Random& random, Visit visit) {
  const int bits = 64 - __builtin_clzll(count);
  const uint64_t mask = ~uint64_t(0) >> (64 - bits);
  const uint64_t keys[] = {random.next(), random.next(), random.next()};
  for (uint64_t step = 0; step <= mask; ++step) {
    uint64_t number = step;
    for (uint64_t key : keys) {  // Each line can be undone, so no two steps meet.
      number = (number * (key | 1) + (key >> 32)) & mask;
      number ^= number >> (bits + 1) / 2;
    }
    if (number < count) visit(number);
  }
}

}  // namespace
}  // namespace cpu_executor
