// The ops, up to the point where CPU and CUDA part.
#pragma once

#include <memory>

#include "boxforge/box_sources.hpp"
#include "boxforge/nms.hpp"
#include "core/op.hpp"

namespace boxforge {

std::unique_ptr<Kernel> make_decode_nms(const Attributes& attributes);
std::unique_ptr<Kernel> make_nms(const Attributes& attributes);
std::unique_ptr<Kernel> make_rotated_iou(const Attributes& attributes);
std::unique_ptr<Kernel> make_rotated_iou_gradient(const Attributes& attributes);

inline Floats floats_of(const bf_tensor& tensor) {
  return {tensor.data, tensor.type == BF_FLOAT16};
}

// Within each image, every box of `a` with every box of `b`, or only with the one in its own row.
struct BoxPairs {
  RotatedBoxes a, b;
  int batch;
  bool aligned;

  // Where a pair is in a [B, N, M] tensor.
  BF_INLINE int64_t index_of(int64_t image, int row, int column) const {
    return (image * a.count + row) * b.count + column;
  }
};

struct IouCall {
  BoxPairs pairs;
  Overlap overlap;
  float* overlaps;
};

struct IouGradientCall {
  BoxPairs pairs;
  Floats upstream;
  float *by_a, *by_b;
};

// Defined by the backend that the library is linked with. There is always something to write.
// `prepare_nms` asks for the scratch that only this backend needs.
void prepare_nms(const NmsCall& call, Plan& plan);
void launch_nms(const NmsCall& call, const HeadBoxes& boxes, const Call& context);
void launch_nms(const NmsCall& call, const GivenBoxes& boxes, const Call& context);
void launch_iou(const IouCall& call, void* stream);
void launch_iou_gradient(const IouGradientCall& call, void* stream);

}  // namespace boxforge
