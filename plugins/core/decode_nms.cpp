#include "core/decode_nms.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "core/workspace.hpp"

namespace boxforge {
namespace {

// Keeps every index that the kernels form within 32 bits.
constexpr int64_t kMaxAnchors = 1 << 26, kMaxBatch = 65535, kMaxClasses = 1 << 20;

// The float for which `logit > result` is exactly `sigmoid(logit) > score`.
float logit_threshold(double score) {
  const double exact = std::log(score) - std::log(1 - score);
  const float nearest = float(exact);
  return nearest > exact ? std::nextafter(nearest, -INFINITY) : nearest;
}

Map map_of(const bf_tensor& tensor) {
  const int64_t channels = tensor.dims[1], cells = tensor.dims[2] * tensor.dims[3];
  const bool is_half = tensor.type == BF_FLOAT16;
  if (tensor.layout == BF_LINEAR) return {tensor.data, channels * cells, int(cells), 1, is_half};
  const int64_t padded = (channels + 7) / 8 * 8;
  return {tensor.data, padded * cells, 1, int(padded), is_half};
}

class DecodeNms final : public Kernel {
 public:
  explicit DecodeNms(const Attributes& attributes) {
    const std::vector<float>& strides = attributes.reals("strides");
    coding_.level_count = int(strides.size());
    for (size_t level = 0; level < strides.size(); ++level) {
      coding_.levels[level].stride = strides[level];
    }
    coding_.bins = attributes.integer("bins");
    coding_.cell_offset = attributes.real("cell_offset");
    coding_.angle_scale = attributes.real("angle_scale");
    coding_.angle_offset = attributes.real("angle_offset");
    coding_.rotated = attributes.choice("box_kind") == "rotated";

    rules_.logit_threshold = logit_threshold(attributes.real("score_threshold"));
    rules_.overlap_threshold = attributes.real("iou_threshold");
    rules_.max_det = attributes.integer("max_det");
    rules_.max_candidates = attributes.integer("max_candidates");
    rules_.overlap = Overlap(attributes.integer("overlap"));
    rules_.suppression = Suppression(attributes.integer("suppression"));
    rules_.class_agnostic = attributes.integer("class_agnostic") != 0;
  }

  size_t workspace_size(const bf_tensor* inputs) const override {
    Workspace measure;
    scratch_for(head_of(inputs), measure);
    return measure.used();
  }

  void run(const bf_tensor* inputs, const bf_tensor* outputs, void* memory,
           void* stream) const override {
    const DflHead head = head_of(inputs);
    if (head.batch == 0) return;
    const auto ints = [&](int index) { return static_cast<int32_t*>(outputs[index].data); };
    const auto floats = [&](int index) { return static_cast<float*>(outputs[index].data); };
    const DetectionOutputs results = {ints(0), floats(1), floats(2),      ints(3),
                                      ints(4), ints(5),   rules_.max_det, head.rotated ? 5 : 4};
    Workspace workspace(memory);
    launch_decode_nms({head, rules_, scratch_for(head, workspace), results}, stream);
  }

 private:
  DflHead head_of(const bf_tensor* inputs) const {
    DflHead head = coding_;
    const int levels = head.level_count;
    const int64_t batch = inputs[0].dims[0], classes = inputs[levels].dims[1];
    if (batch > kMaxBatch) throw std::invalid_argument("the batch must be at most 65535");
    if (classes < 1 || classes > kMaxClasses) {
      throw std::invalid_argument("class_logits must have 1 to 2^20 classes");
    }
    int64_t anchors = 0;
    for (int index = 0; index < levels; ++index) {
      Level& level = head.levels[index];
      const int64_t cells = inputs[index].dims[2] * inputs[index].dims[3];
      level.first_anchor = int(anchors);
      anchors += cells;
      if (anchors > kMaxAnchors || anchors * classes > INT32_MAX) {
        throw std::invalid_argument("the limits are 2^26 anchors and 2^31 anchors x classes");
      }
      level.cells = int(cells);
      level.width = int(inputs[index].dims[3]);
      level.sides = map_of(inputs[index]);
      level.classes = map_of(inputs[levels + index]);
      if (head.rotated) level.angles = map_of(inputs[2 * levels + index]);
    }
    head.batch = int(batch);
    head.anchors = int(anchors);
    head.class_count = int(classes);
    return head;
  }

  NmsScratch scratch_for(const DflHead& head, Workspace& workspace) const {
    int suppressors = std::min(head.anchors, rules_.max_candidates);
    if (rules_.suppression != Suppression::kFast)
      suppressors = std::min(suppressors, rules_.max_det);
    const size_t batch = head.batch;
    return {workspace.take<int32_t>(batch), workspace.take<Key>(batch * head.anchors),
            workspace.take<Shape>(batch * suppressors), head.anchors, suppressors};
  }

  DflHead coding_{};
  NmsRules rules_{};
};

}  // namespace

std::unique_ptr<Kernel> make_decode_nms(const Attributes& attributes) {
  return std::make_unique<DecodeNms>(attributes);
}

}  // namespace boxforge
