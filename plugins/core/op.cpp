#include "core/op.hpp"

#include <algorithm>
#include <stdexcept>

#include "core/kernels.hpp"

namespace boxforge {
namespace {

const OpSchema& schema_named(std::string_view name) {
  for (const OpSchema& schema : op_schemas()) {
    if (schema.name == name) return schema;
  }
  throw std::invalid_argument("unknown op '" + std::string(name) + "'");
}

std::unique_ptr<Kernel> make_kernel(const OpSchema& schema, const Attributes& attributes) {
  if (schema.name == "BoxforgeDecodeNMS") return make_decode_nms(attributes);
  if (schema.name == "BoxforgeNMS") return make_nms(attributes);
  if (schema.name == "BoxforgeRotatedIoU") return make_rotated_iou(attributes);
  if (schema.name == "BoxforgeRotatedIoUGradient") return make_rotated_iou_gradient(attributes);
  throw std::logic_error(schema.name + " has no kernel");
}

void check_data(const std::vector<Slot>& slots, const bf_tensor* tensors) {
  for (size_t index = 0; index < slots.size(); ++index) {
    const bf_tensor& tensor = tensors[index];
    const bool empty = std::count(tensor.dims, tensor.dims + tensor.rank, 0) > 0;
    if (!tensor.data && !empty) throw std::invalid_argument(slots[index].name + " has no data");
  }
}

}  // namespace

Op::Op(std::string_view name, const std::vector<bf_field>& fields)
    : schema(schema_named(name)),
      attributes(schema, fields),
      signature(schema, attributes),
      kernel_(make_kernel(schema, attributes)) {}

size_t Op::workspace_size(const bf_tensor* inputs, int input_count) const {
  signature.check_inputs(inputs, input_count);
  return kernel_->workspace_size(inputs);
}

void Op::run(const bf_tensor* inputs, int input_count, const bf_tensor* outputs, int output_count,
             void* workspace, void* stream) const {
  const bool needs_workspace = workspace_size(inputs, input_count) > 0;
  signature.check_outputs(inputs, outputs, output_count);
  check_data(signature.inputs, inputs);
  check_data(signature.outputs, outputs);
  if (needs_workspace && (!workspace || reinterpret_cast<uintptr_t>(workspace) % 16 != 0)) {
    throw std::invalid_argument("the workspace is missing or not aligned to 16 bytes");
  }
  kernel_->run(inputs, outputs, workspace, stream);
}

}  // namespace boxforge
