#include "boxforge/boxforge_cpu.h"
#include "core/guarded.hpp"
#include "cpu/parallel.hpp"
#include "cpu/suppress.hpp"

using namespace boxforge;

namespace {

struct BoxList {
  const float* boxes;
  const int32_t* classes;
  int columns, max_det;
  int64_t* kept;
  int listed = 0;

  bool rotated() const { return columns == 5; }
  int group(Key key) const { return classes ? classes[index_of(key)] : 0; }

  void fetch(const Key* keys, int count, Box* fetched) const {
    for (int rank = 0; rank < count; ++rank) {
      const float* v = boxes + int64_t(index_of(keys[rank])) * columns;
      fetched[rank] = {{v[0], v[1], v[2], v[3], rotated() ? v[4] : 0}};
    }
  }

  bool offer(Key key, const Box&) {
    kept[listed++] = index_of(key);
    return listed < max_det;
  }
};

}  // namespace

const char* bf_cpu_best_variant(void) {
#ifdef __x86_64__
  // These also ask whether the operating system saves the registers. All with AVX2 have F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("bmi2")) {
    return "baseline";
  }
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  return has_avx512 ? "avx512" : "avx2";
#else
  return "baseline";
#endif
}

void bf_cpu_set_threads(int32_t count) { thread_limit = count; }

int32_t bf_cpu_nms(const float* boxes, const float* scores, const int32_t* classes, int32_t count,
                   int32_t columns, float iou_threshold, float score_threshold, int32_t max_det,
                   int32_t overlap, int32_t suppression, int64_t* kept) {
  if (count == 0 || max_det == 0) return 0;
  const bool usable = boxes && scores && kept && count > 0 && count <= 1 << 30 && max_det > 0 &&
                      (columns == 4 || columns == 5) && uint32_t(overlap) <= 1 &&
                      uint32_t(suppression) <= 2;
  BoxList list = {boxes, classes, columns, max_det, kept};
  const int failed = guarded(usable, [&] {
    const auto keys = uninitialised<Key>(count);
    int found = 0;
    for (int index = 0; index < count; ++index) {
      keys[found] = make_key(scores[index], index);
      found += (scores[index] > score_threshold) & (scores[index] < INFINITY);
    }
    NmsRules rules{};
    rules.overlap_threshold = iou_threshold;
    rules.max_det = max_det;
    rules.max_candidates = count;
    rules.suppression = Suppression(suppression);
    with_measure(Overlap(overlap), list.rotated(), [&](auto measure) {
      suppress<decltype(measure)>(keys.get(), found, rules, list);
    });
  });
  return failed ? -1 : list.listed;
}
