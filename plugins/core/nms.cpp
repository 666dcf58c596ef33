// The two NMS ops. They differ only in where scores and boxes come from.
#include <cmath>

#include "core/kernels.hpp"
#include "core/nms_inputs.hpp"

namespace boxforge {
namespace {

// The float for which `logit > result` is exactly `sigmoid(logit) > score`.
float logit_threshold(double score) {
  const double exact = std::log(score) - std::log(1 - score);
  const float nearest = float(exact);
  return nearest > exact ? std::nextafter(nearest, -INFINITY) : nearest;
}

template <class Inputs>
class NmsKernel final : public Kernel {
 public:
  explicit NmsKernel(const Attributes& attributes)
      : inputs_(attributes), takes_thresholds_(attributes.choice("thresholds") == "inputs") {
    const float score = attributes.real("score_threshold");
    rules_.merit_threshold = inputs_.merits_are_logits() ? logit_threshold(score) : score;
    rules_.overlap_threshold = attributes.real("iou_threshold");
    rules_.max_det = attributes.integer("max_det");
    rules_.max_candidates = attributes.integer("max_candidates");
    rules_.max_per_class = attributes.integer("max_per_class");
    rules_.overlap = Overlap(attributes.integer("overlap"));
    rules_.suppression = Suppression(attributes.integer("suppression"));
    rules_.class_agnostic = attributes.integer("class_agnostic") != 0;
    rules_.multi_label = attributes.integer("multi_label") != 0;
  }

  void prepare(Plan& plan) const override {
    const Merits merits = inputs_.merits(plan.inputs());
    const NmsScratch sizes = sizes_for(merits);
    plan.scratch<int32_t>("counts", merits.batch);
    plan.scratch<int32_t>("class counts", int64_t(merits.batch) * sizes.class_counts_per_image);
    plan.scratch<Key>("keys", int64_t(merits.batch) * sizes.keys_per_image);
    prepare_nms({merits, rules_, sizes, {}}, plan);
  }

  void run(Call& call) const override {
    const bf_tensor *inputs = call.inputs(), *outputs = call.outputs();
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
    NmsScratch scratch = sizes_for(merits);
    scratch.counts = call.scratch<int32_t>("counts");
    scratch.class_counts = call.scratch<int32_t>("class counts");
    scratch.keys = call.scratch<Key>("keys");
    launch_nms({merits, rules, scratch, results}, inputs_.boxes(inputs, merits), call);
  }

 private:
  NmsScratch sizes_for(const Merits& merits) const {
    const int class_counts = rules_.max_per_class ? merits.class_count : 0;
    const int keys = merits.anchors * (rules_.multi_label ? merits.class_count : 1);
    return {nullptr, nullptr, nullptr, nullptr, class_counts, keys, 0};
  }

  const Inputs inputs_;
  const bool takes_thresholds_;
  NmsRules rules_{};
};

}  // namespace

std::unique_ptr<Kernel> make_decode_nms(const Attributes& attributes) {
  return std::make_unique<NmsKernel<HeadInputs>>(attributes);
}

std::unique_ptr<Kernel> make_nms(const Attributes& attributes) {
  return std::make_unique<NmsKernel<DecodedInputs>>(attributes);
}

}  // namespace boxforge
