// The two NMS ops. They differ only in where scores and boxes come from.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "core/kernels.hpp"
#include "core/workspace.hpp"

namespace boxforge {
namespace {

// These keep every index that the kernels form within 32 bits.
constexpr int64_t kMaxAnchors = 1 << 26, kMaxBatch = 65535, kMaxClasses = 1 << 20;
constexpr int64_t kMaxMerits = INT32_MAX - 65535;

// The float for which `logit > result` is exactly `sigmoid(logit) > score`.
float logit_threshold(double score) {
  const double exact = std::log(score) - std::log(1 - score);
  const float nearest = float(exact);
  return nearest > exact ? std::nextafter(nearest, -INFINITY) : nearest;
}

Merits merits_without_levels(int64_t batch, int64_t classes, bool are_logits) {
  if (batch > kMaxBatch) throw std::invalid_argument("the batch must be at most 65535");
  if (classes < 1 || classes > kMaxClasses) {
    throw std::invalid_argument("the scores must have 1 to 2^20 classes");
  }
  return {{}, 0, int(batch), 0, int(classes), are_logits};
}

void add_level(Merits& merits, const Map& map, int64_t cells) {
  const int64_t anchors = merits.anchors + cells;
  if (anchors > kMaxAnchors || anchors * merits.class_count > kMaxMerits) {
    throw std::invalid_argument("the limits are 2^26 anchors and 2.1e9 anchors x classes");
  }
  merits.levels[merits.level_count++] = {map, merits.anchors, int(cells)};
  merits.anchors = int(anchors);
}

class DflInputs {
 public:
  static constexpr bool kLogits = true;

  explicit DflInputs(const Attributes& attributes) {
    for (float stride : attributes.reals("strides")) {
      coding_.levels[coding_.level_count++].stride = stride;
    }
    for (const char* name : {"box_coding", "objectness", "class_count", "box_channel",
                             "class_channel", "angle_channel"}) {
      if (attributes.integer(name)) throw std::invalid_argument("no kernel for this head yet");
    }
    if (attributes.integer("bins") == 1 || attributes.integer("anchors_per_cell") > 1 ||
        attributes.choice("angle_activation") == "none") {
      throw std::invalid_argument("no kernel for this head yet");
    }
    coding_.bins = attributes.integer("bins");
    coding_.cell_offset = attributes.real("cell_offset");
    coding_.angle_scale = attributes.real("angle_scale");
    coding_.angle_offset = attributes.real("angle_offset");
    coding_.rotated = attributes.choice("box_kind") == "rotated";
  }

  int count() const { return coding_.level_count * (coding_.rotated ? 3 : 2); }

  Merits merits(const bf_tensor* inputs) const {
    const bf_tensor* maps = inputs + coding_.level_count;
    Merits merits = merits_without_levels(maps[0].dims[0], maps[0].dims[1], kLogits);
    for (int level = 0; level < coding_.level_count; ++level) {
      add_level(merits, map_of(maps[level]), maps[level].dims[2] * maps[level].dims[3]);
    }
    return merits;
  }

  DflBoxes boxes(const bf_tensor* inputs, const Merits& merits) const {
    DflBoxes boxes = coding_;
    for (int index = 0; index < boxes.level_count; ++index) {
      DflBoxes::Level& level = boxes.levels[index];
      level.first_anchor = merits.levels[index].first_anchor;
      level.width = int(inputs[index].dims[3]);
      level.sides = map_of(inputs[index]);
      if (boxes.rotated) level.angles = map_of(inputs[2 * boxes.level_count + index]);
    }
    return boxes;
  }

 private:
  static Map map_of(const bf_tensor& tensor) {
    // A grid too large for this bound is refused by `add_level`.
    const int64_t cells = std::min(tensor.dims[2] * tensor.dims[3], kMaxAnchors);
    const int64_t channels = tensor.dims[1], padded = (channels + 7) / 8 * 8;
    if (tensor.layout == BF_LINEAR) return {floats_of(tensor), channels * cells, int(cells), 1};
    return {floats_of(tensor), padded * cells, 1, int(padded)};
  }

  DflBoxes coding_{};
};

class DecodedInputs {
 public:
  static constexpr bool kLogits = false;

  explicit DecodedInputs(const Attributes&) {}

  int count() const { return 2; }

  Merits merits(const bf_tensor* inputs) const {
    const int64_t* dims = inputs[1].dims;
    Merits merits = merits_without_levels(dims[0], dims[2], kLogits);
    add_level(merits, {floats_of(inputs[1]), dims[1] * dims[2], 1, int(dims[2])}, dims[1]);
    return merits;
  }

  GivenBoxes boxes(const bf_tensor* inputs, const Merits& merits) const {
    const bool per_class = inputs[0].rank == 4;
    const int columns = int(inputs[0].dims[inputs[0].rank - 1]);
    const int64_t anchor_step = columns * (per_class ? merits.class_count : 1);
    return {floats_of(inputs[0]), merits.anchors * anchor_step, anchor_step,
            per_class ? columns : 0, columns == 5};
  }
};

template <class Inputs>
class NmsKernel final : public Kernel {
 public:
  explicit NmsKernel(const Attributes& attributes)
      : inputs_(attributes), takes_thresholds_(attributes.choice("thresholds") == "inputs") {
    const float score = attributes.real("score_threshold");
    rules_.merit_threshold = Inputs::kLogits ? logit_threshold(score) : score;
    rules_.overlap_threshold = attributes.real("iou_threshold");
    rules_.max_det = attributes.integer("max_det");
    rules_.max_candidates = attributes.integer("max_candidates");
    rules_.max_per_class = attributes.integer("max_per_class");
    rules_.overlap = Overlap(attributes.integer("overlap"));
    rules_.suppression = Suppression(attributes.integer("suppression"));
    rules_.class_agnostic = attributes.integer("class_agnostic") != 0;
    rules_.multi_label = attributes.integer("multi_label") != 0;
  }

  size_t workspace_size(const bf_tensor* inputs) const override {
    Workspace measure;
    scratch_for(inputs_.merits(inputs), measure);
    return measure.used();
  }

  void run(const bf_tensor* inputs, const bf_tensor* outputs, void* memory,
           void* stream) const override {
    const Merits merits = inputs_.merits(inputs);
    if (merits.batch == 0) return;
    NmsRules rules = rules_;
    if (takes_thresholds_) {
      rules.score_input = static_cast<const float*>(inputs[inputs_.count()].data);
      rules.overlap_input = static_cast<const float*>(inputs[inputs_.count() + 1].data);
    }
    const auto ints = [&](int index) { return static_cast<int32_t*>(outputs[index].data); };
    const auto floats = [&](int index) { return static_cast<float*>(outputs[index].data); };
    const DetectionOutputs results = {ints(0), floats(1), floats(2),     ints(3),
                                      ints(4), ints(5),   rules.max_det, int(outputs[1].dims[2])};
    Workspace workspace(memory);
    launch_nms({merits, rules, scratch_for(merits, workspace), results},
               inputs_.boxes(inputs, merits), stream);
  }

 private:
  NmsScratch scratch_for(const Merits& merits, Workspace& workspace) const {
    const int class_counts = rules_.max_per_class ? merits.class_count : 0;
    const int keys = merits.anchors * (rules_.multi_label ? merits.class_count : 1);
    int suppressors = std::min(keys, rules_.max_candidates);
    if (rules_.suppression == Suppression::kNone) suppressors = 0;
    if (rules_.suppression == Suppression::kGreedy && !rules_.max_per_class) {
      suppressors = std::min(suppressors, rules_.max_det);
    }
    const size_t batch = merits.batch;
    return {workspace.take<int32_t>(batch),
            workspace.take<int32_t>(batch * class_counts),
            workspace.take<Key>(batch * keys),
            workspace.take<NmsScratch::LargestContender>(batch * suppressors),
            class_counts,
            keys,
            suppressors};
  }

  const Inputs inputs_;
  const bool takes_thresholds_;
  NmsRules rules_{};
};

}  // namespace

std::unique_ptr<Kernel> make_decode_nms(const Attributes& attributes) {
  return std::make_unique<NmsKernel<DflInputs>>(attributes);
}

std::unique_ptr<Kernel> make_nms(const Attributes& attributes) {
  return std::make_unique<NmsKernel<DecodedInputs>>(attributes);
}

}  // namespace boxforge
