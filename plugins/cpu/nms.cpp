// The NMS ops on the CPU, with threads over images.
#include "core/kernels.hpp"
#include "cpu/collect.hpp"
#include "cpu/decode.hpp"
#include "cpu/parallel.hpp"
#include "cpu/suppress.hpp"

namespace boxforge {
namespace {

template <class Boxes>
struct Image {
  const NmsCall& call;
  const Boxes& boxes;
  const int image;
  int listed = 0;

  bool rotated() const { return boxes.rotated; }
  int group(Key key) const { return call.rules.group_of(call.merits.origin_of(key).label); }

  void fetch(const Key* keys, int count, Box* fetched) const {
    decode(boxes, call.merits, image, keys, count, fetched);
  }

  bool offer(Key key, const Box& box) {
    const Origin origin = call.merits.origin_of(key);
    const int limit = call.rules.max_per_class;
    if (limit && call.scratch.class_counts_of(image)[origin.label]++ >= limit) return true;
    call.outputs.write(image, listed++, {box, call.merits.score_of(key), origin});
    return listed < call.rules.max_det;
  }

  // Lists the detections among at least the `depth` best candidates, and counts all candidates.
  int detect(int depth) {
    Shortlist shortlist(call.scratch.keys_of(image), depth);
    collect(call, image, shortlist);
    listed = 0;
    std::fill_n(call.scratch.class_counts_of(image), call.scratch.class_counts_per_image, 0);
    with_measure(call.rules.overlap, rotated(), [&](auto measure) {
      suppress<decltype(measure)>(shortlist.keys(), shortlist.size(), call.rules, *this);
    });
    return shortlist.offered();
  }

  void process() {
    const NmsRules& rules = call.rules;
    const int depth = std::min(rules.max_candidates, rules.is_top_k() ? rules.max_det : INT32_MAX);
    const int found = detect(depth);
    if (listed < rules.max_det && depth < std::min(found, rules.max_candidates)) {
      detect(rules.max_candidates);
    }
    for (int rank = listed; rank < call.rules.max_det; ++rank) call.outputs.write(image, rank, {});
    call.outputs.counts[image] = listed;
    call.outputs.overflow[image] = std::max(found - call.rules.max_candidates, 0);
  }
};

template <class Boxes>
void process_images(const NmsCall& call, const Boxes& boxes) {
  const Merits& merits = call.merits;
  const double nanoseconds = double(merits.batch) * merits.anchors * (10 + merits.class_count / 8);
  parallel_for(merits.batch, nanoseconds,
               [&](int64_t image) { Image<Boxes>{call, boxes, int(image)}.process(); });
}

}  // namespace

void prepare_nms(const NmsCall&, Plan&) {}

void launch_nms(const NmsCall& call, const HeadBoxes& boxes, const Call&) {
  process_images(call, boxes);
}

void launch_nms(const NmsCall& call, const GivenBoxes& boxes, const Call&) {
  process_images(call, boxes);
}

}  // namespace boxforge
