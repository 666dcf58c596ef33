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

  void prepare(Plan& plan) const override {
    const bf_tensor* inputs = plan.inputs();
    const double batch = inputs[0].dims[0], a = inputs[0].dims[1], b = inputs[1].dims[1];
    if (batch * std::max(a, b) > kMaxBoxes || (!aligned_ && batch * a * b > kMaxPairs)) {
      throw std::invalid_argument("the limits are 2^28 boxes on a side and 2^36 pairs");
    }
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

  void run(Call& call) const override {
    const BoxPairs pairs = pairs_of(call.inputs());
    if (pairs.batch == 0 || pairs.a.count == 0 || pairs.b.count == 0) return;
    launch_iou({pairs, overlap_, call.output<float>(0)}, call.stream());
  }

 private:
  const Overlap overlap_;
};

class IouGradientKernel final : public PairKernel {
 public:
  using PairKernel::PairKernel;

  void run(Call& call) const override {
    const BoxPairs pairs = pairs_of(call.inputs());
    if (pairs.batch == 0 || (pairs.a.count == 0 && pairs.b.count == 0)) return;
    const Floats upstream = floats_of(call.inputs()[2]);
    launch_iou_gradient({pairs, upstream, call.output<float>(0), call.output<float>(1)},
                        call.stream());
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
