// Rotated IoU and its gradient on the CPU: a pack of boxes at a time, with threads over rows.
#include "boxforge/gradient.hpp"
#include "core/kernels.hpp"
#include "cpu/buffer.hpp"
#include "cpu/lanes.hpp"
#include "cpu/parallel.hpp"

namespace boxforge {
namespace {

// Rough costs, to decide on threads.
constexpr double kNanosecondsPerPair = 1, kNanosecondsPerBox = 10, kGradientFactor = 4;

// The rows from `first`. Lanes beyond `end` repeat the last one.
BF_INLINE RectangleOf<Lanes> pack_of(const RotatedBoxes& boxes, int64_t first, int64_t end) {
  const int last_lane = int(std::min<int64_t>(end - first, kLanes)) - 1;
  return boxes.rectangle_from([&](int column) {
    return Lanes::from([&](int lane) {
      return boxes.values[(first + std::min(lane, last_lane)) * boxes.columns + column];
    });
  });
}

// The boxes of all images, each with packs of its own.
template <class Measure>
struct Packed {
  Packed(const RotatedBoxes& boxes, int batch)
      : count(boxes.count),
        packs(packs_for(count)),
        shapes(uninitialised<RectangleOf<Lanes>>(size_t(batch) * packs)),
        cores(uninitialised<BoundsOf<Lanes>>(size_t(batch) * packs)) {
    const float spread = Measure::spread(0);
    for (int64_t image = 0, pack = 0; image < batch; ++image) {
      for (int first = 0; first < count; first += kLanes, ++pack) {
        shapes[pack] = pack_of(boxes, image * count + first, (image + 1) * count);
        cores[pack] = Measure::core(shapes[pack], spread);
      }
    }
  }

  // Holds the box in `row` against its image's boxes in `other`. For each pack of those, calls
  // `near(first, own, partners)` or `far(first)`.
  template <class Near, class Far>
  BF_INLINE void meet_partners(int64_t row, const Packed& other, Near near, Far far) const {
    const int64_t image = row / count, pack = image * packs + row % count / kLanes;
    const int lane = int(row % count % kLanes), partner_packs = other.packs;
    const RectangleOf<Lanes> own = in_every_lane(lane_of(shapes[pack], lane));
    const BoundsOf<Lanes> core = in_every_lane(lane_of(cores[pack], lane));
    const BoundsOf<Lanes>* partner_cores = other.cores.get() + image * partner_packs;
    const RectangleOf<Lanes>* partners = other.shapes.get() + image * partner_packs;
    for (int index = 0; index < partner_packs; ++index) {
      if (any(meet(partner_cores[index], core))) {
        near(index * kLanes, own, partners[index]);
      } else {
        far(index * kLanes);
      }
    }
  }

  const int count, packs;
  Buffer<RectangleOf<Lanes>> shapes;
  Buffer<BoundsOf<Lanes>> cores;
};

template <class Measure>
void pairwise_iou(const BoxPairs& pairs, float* overlaps) {
  const Packed<Measure> a(pairs.a, pairs.batch), b(pairs.b, pairs.batch);
  const int64_t rows = int64_t(pairs.batch) * a.count;
  parallel_for(rows, kNanosecondsPerPair * rows * b.count, [&](int64_t row) {
    const int columns = b.count;
    float* const out = overlaps + row * columns;
    a.meet_partners(
        row, b,
        [=](int first, const auto& own, const auto& partners) {
          Measure::between(own, partners).store(out + first, columns - first);
        },
        [=](int first) { Lanes(0.0f).store(out + first, columns - first); });
  });
}

// Calls `use(first, used, a, b)` for each pack of aligned pairs.
template <class Use>
void for_each_aligned_pack(const BoxPairs& pairs, double cost_factor, Use use) {
  const int rows = pairs.batch * pairs.a.count;
  parallel_for(packs_for(rows), cost_factor * kNanosecondsPerBox * rows, [&](int64_t pack) {
    const int first = int(pack) * kLanes;
    use(first, std::min(rows - first, kLanes), pack_of(pairs.a, first, rows),
        pack_of(pairs.b, first, rows));
  });
}

void aligned_gradient(const IouGradientCall& call) {
  for_each_aligned_pack(call.pairs, kGradientFactor, [&](int first, int used, auto a, auto b) {
    const Lanes upstream =
        Lanes::from([&](int lane) { return lane < used ? call.upstream[first + lane] : 0; });
    BoxOf<Lanes> by_a = {}, by_b = {};
    add_iou_gradient(a, b, upstream, by_a);
    add_iou_gradient(b, a, upstream, by_b);
    for (int lane = 0; lane < used; ++lane) {
      call.pairs.a.write_gradient(first + lane, lane_of(by_a, lane), call.by_a);
      call.pairs.b.write_gradient(first + lane, lane_of(by_b, lane), call.by_b);
    }
  });
}

// Each box sums its own pairs, so the result does not depend on the threads.
void pairwise_gradient(const IouGradientCall& call) {
  const BoxPairs& pairs = call.pairs;
  const Packed<RotatedIou> a(pairs.a, pairs.batch), b(pairs.b, pairs.batch);
  for (const bool is_a : {true, false}) {
    const Packed<RotatedIou>&own = is_a ? a : b, &other = is_a ? b : a;
    const int64_t rows = int64_t(pairs.batch) * own.count;
    parallel_for(
        rows, kGradientFactor * kNanosecondsPerPair * rows * other.count, [&](int64_t row) {
          const int image = int(row / own.count), index = int(row % own.count);
          const auto upstream_of = [&](int partner) {
            if (partner >= other.count) return 0.0f;
            return call.upstream[is_a ? pairs.index_of(image, index, partner)
                                      : pairs.index_of(image, partner, index)];
          };
          BoxOf<Lanes> totals = {};
          const auto add = [&](int first, const auto& shape, const auto& partners) {
            const Lanes upstream = Lanes::from([&](int lane) { return upstream_of(first + lane); });
            add_iou_gradient(shape, partners, upstream, totals);
          };
          own.meet_partners(row, other, add, [](int) {});
          Box total = {};
          for (int lane = 0; lane < kLanes; ++lane) {
            for (int column = 0; column < 5; ++column)
              total.values[column] += totals.values[column][lane];
          }
          (is_a ? pairs.a : pairs.b).write_gradient(row, total, is_a ? call.by_a : call.by_b);
        });
  }
}

}  // namespace

void launch_iou(const IouCall& call, void*) {
  with_rotated_measure(call.overlap, [&](auto measure) {
    using Measure = decltype(measure);
    if (!call.pairs.aligned) return pairwise_iou<Measure>(call.pairs, call.overlaps);
    for_each_aligned_pack(call.pairs, 1, [&](int first, int used, auto a, auto b) {
      Measure::between(a, b).store(call.overlaps + first, used);
    });
  });
}

void launch_iou_gradient(const IouGradientCall& call, void*) {
  call.pairs.aligned ? aligned_gradient(call) : pairwise_gradient(call);
}

}  // namespace boxforge
