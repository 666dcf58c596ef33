#include "core/op.hpp"

#include <algorithm>
#include <stdexcept>

namespace boxforge {
namespace {

const OpSchema& schema_named(std::string_view name) {
  for (const OpSchema& schema : op_schemas()) {
    if (schema.name == name) return schema;
  }
  throw std::invalid_argument("unknown op '" + std::string(name) + "'");
}

void check_data(const std::vector<Slot>& slots, const bf_tensor* tensors) {
  for (size_t index = 0; index < slots.size(); ++index) {
    const bf_tensor& tensor = tensors[index];
    const bool empty = std::count(tensor.dims, tensor.dims + tensor.rank, 0) > 0;
    if (!tensor.data && !empty) throw std::invalid_argument(slots[index].name + " has no data");
  }
}

bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

bool are_aligned(const bf_tensor* tensors, int count) {
  return std::all_of(tensors, tensors + count, [](auto& one) { return is_aligned(one.data); });
}

}  // namespace

const std::vector<OpSchema>& op_schemas() {
  // Never destroyed: TensorRT may still use a plugin while the process exits.
  static const auto* schemas = [] {
    auto* all = new std::vector<OpSchema>;
    if (add_own_ops) add_own_ops(*all);
    if (add_user_ops) add_user_ops(*all);
    return all;
  }();
  return *schemas;
}

Op::Op(std::string_view name, const std::vector<bf_field>& fields)
    : schema(schema_named(name)),
      attributes(schema, fields),
      signature(schema, attributes),
      kernel_(schema.make_kernel(attributes)) {}

Plan Op::prepare(const bf_tensor* inputs, int input_count, bool general_only) const {
  signature.check_inputs(inputs, input_count);
  Plan plan(signature, inputs, general_only);
  kernel_->prepare(plan);
  return plan;
}

size_t Op::workspace_size(const bf_tensor* inputs, int input_count) const {
  const Plan best = prepare(inputs, input_count, false);
  const size_t size = best.described().workspace_size;
  if (!best.is_fast()) return size;
  return std::max(size, prepare(inputs, input_count, true).described().workspace_size);
}

void Op::run(const bf_tensor* inputs, int input_count, const bf_tensor* outputs, int output_count,
             void* workspace, void* stream, const bf_run_options& options) const {
  signature.check_inputs(inputs, input_count);
  signature.check_outputs(inputs, outputs, output_count);
  check_data(signature.inputs, inputs);
  check_data(signature.outputs, outputs);
  const bool aligned = are_aligned(inputs, input_count) && are_aligned(outputs, output_count);
  Plan plan(signature, inputs, options.general_only || !aligned);
  kernel_->prepare(plan);
  const bool needs_workspace = plan.described().workspace_size > 0 && !options.scratch;
  if (needs_workspace && (!workspace || !is_aligned(workspace))) {
    throw std::invalid_argument("the workspace is missing or not aligned to 16 bytes");
  }
  Call call(plan, outputs, workspace, stream, options);
  kernel_->run(call);
  call.check_is_finished();
}

}  // namespace boxforge
