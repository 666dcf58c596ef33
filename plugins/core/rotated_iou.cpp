// The rotated IoU op and its gradient.
#include <algorithm>
#include <stdexcept>

#include "core/kernels.hpp"

namespace boxforge {
namespace {

// These keep the number of a kernel's blocks within 32 bits.
constexpr double kMaxBoxes = 0x1p28, kMaxPairs = 0x1p36;

class PairKernel : public Kernel {
 public:
  explicit PairKernel(const Attributes& attributes)
      : aligned_(attributes.choice("pairing") == "aligned") {}

  size_t workspace_size(const bf_tensor* inputs) const override {
    const double batch = inputs[0].dims[0], a = inputs[0].dims[1], b = inputs[1].dims[1];
    if (batch * std::max(a, b) > kMaxBoxes || (!aligned_ && batch * a * b > kMaxPairs)) {
      throw std::invalid_argument("the limits are 2^28 boxes on a side and 2^36 pairs");
    }
    return 0;
  }

 protected:
  BoxPairs pairs_of(const bf_tensor* inputs) const {
    const auto boxes = [](const bf_tensor& tensor) {
      return RotatedBoxes{floats_of(tensor), int(tensor.dims[1]), int(tensor.dims[2])};
    };
    return {boxes(inputs[0]), boxes(inputs[1]), int(inputs[0].dims[0]), aligned_};
  }

 private:
  const bool aligned_;
};

class IouKernel final : public PairKernel {
 public:
  explicit IouKernel(const Attributes& attributes)
      : PairKernel(attributes), overlap_(Overlap(attributes.integer("overlap"))) {}

  void run(const bf_tensor* inputs, const bf_tensor* outputs, void*, void* stream) const override {
    const BoxPairs pairs = pairs_of(inputs);
    if (pairs.batch == 0 || pairs.a.count == 0 || pairs.b.count == 0) return;
    launch_iou({pairs, overlap_, static_cast<float*>(outputs[0].data)}, stream);
  }

 private:
  const Overlap overlap_;
};

class IouGradientKernel final : public PairKernel {
 public:
  using PairKernel::PairKernel;

  void run(const bf_tensor* inputs, const bf_tensor* outputs, void*, void* stream) const override {
    const BoxPairs pairs = pairs_of(inputs);
    if (pairs.batch == 0 || (pairs.a.count == 0 && pairs.b.count == 0)) return;
    const auto result = [&](int index) { return static_cast<float*>(outputs[index].data); };
    launch_iou_gradient({pairs, floats_of(inputs[2]), result(0), result(1)}, stream);
  }
};

}  // namespace

std::unique_ptr<Kernel> make_rotated_iou(const Attributes& attributes) {
  return std::make_unique<IouKernel>(attributes);
}

std::unique_ptr<Kernel> make_rotated_iou_gradient(const Attributes& attributes) {
  return std::make_unique<IouGradientKernel>(attributes);
}

}  // namespace boxforge
