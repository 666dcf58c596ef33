// The decode + NMS op, up to the point where CPU and CUDA part.
#pragma once

#include <memory>

#include "boxforge/dfl_head.hpp"
#include "core/op.hpp"

namespace boxforge {

struct DecodeNmsCall {
  DflHead head;
  NmsRules rules;
  NmsScratch scratch;
  DetectionOutputs outputs;
};

std::unique_ptr<Kernel> make_decode_nms(const Attributes& attributes);

// Defined by the backend that the library is linked with. The batch is not empty.
void launch_decode_nms(const DecodeNmsCall& call, void* stream);

}  // namespace boxforge
