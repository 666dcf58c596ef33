#include "core/op.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace boxforge {
namespace {

const OpSchema& schema_named(std::string_view name) {
  for (const OpSchema& schema : op_schemas()) {
    if (schema.name == name) return schema;
  }
  throw std::invalid_argument("unknown op '" + std::string(name) + "'");
}

bool is_revision(const bf_field& field) {
  return field.name && std::strcmp(field.name, kWorkspaceField) == 0;
}

std::vector<bf_field> without_revision(std::vector<bf_field> fields) {
  fields.erase(std::remove_if(fields.begin(), fields.end(), is_revision), fields.end());
  return fields;
}

int32_t revision_in(const std::vector<bf_field>& fields) {
  const auto field = std::find_if(fields.begin(), fields.end(), is_revision);
  if (field == fields.end()) return kWorkspaceRevision;
  int32_t revision = 0;
  if (field->type == BF_INT32 && field->length == 1 && field->data) {
    std::memcpy(&revision, field->data, sizeof revision);
  }
  if (revision < kFirstWorkspaceRevision || revision > kWorkspaceRevision) {
    throw std::invalid_argument(
        std::string(kWorkspaceField) + " must be an int32 up to " +
        std::to_string(kWorkspaceRevision) +
        ". If a newer boxforge built this engine, use its plugin, or build the engine again");
  }
  return revision;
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
      attributes(schema, without_revision(fields)),
      signature(schema, attributes),
      workspace_revision_(revision_in(fields)),
      kernel_(schema.make_kernel(attributes)) {}

std::vector<bf_field> Op::fields() const {
  std::vector<bf_field> all = attributes.fields();
  all.push_back({kWorkspaceField, &workspace_revision_, BF_INT32, 1});
  return all;
}

Plan Op::prepare(const bf_tensor* inputs, int input_count, bool general_only) const {
  signature.check_inputs(inputs, input_count);
  Plan plan(signature, inputs, general_only, workspace_revision_);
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
  Plan plan(signature, inputs, options.general_only || !aligned, workspace_revision_);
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
