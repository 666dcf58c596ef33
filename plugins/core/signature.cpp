#include "core/signature.hpp"

#include <map>
#include <stdexcept>

namespace boxforge {
namespace {

using Symbols = std::map<std::string, Extent>;

Extent extent_of(const DimSchema& dim, const Attributes& attributes, const std::string& suffix,
                 Extent here, Symbols& symbols) {
  switch (dim.kind) {
    case DimKind::kSymbol:
      return symbols.emplace(dim.name, here).first->second;
    case DimKind::kEntrySymbol:
      return symbols.emplace(dim.name + suffix, here).first->second;
    case DimKind::kMultiple:
      return {dim.numbers[0] * attributes.integer(dim.name)};
    case DimKind::kByChoice:
      return {dim.numbers.at(attributes.integer(dim.name))};
    default:
      return {dim.numbers[0]};
  }
}

std::vector<Slot> slots_of(const std::vector<TensorSchema>& tensors, const Attributes& attributes,
                           Symbols& symbols) {
  std::vector<Slot> slots;
  for (const TensorSchema& tensor : tensors) {
    const std::string& condition = tensor.when_attribute;
    if (!condition.empty() && attributes.choice(condition) != tensor.when_choice) continue;
    const size_t repeats = tensor.each.empty() ? 1 : attributes.reals(tensor.each).size();
    for (size_t entry = 0; entry < repeats; ++entry) {
      const std::string suffix = tensor.each.empty() ? "" : "_" + std::to_string(entry);
      Slot slot = {tensor.name + suffix, tensor.type, {}};
      for (const DimSchema& dim : tensor.dims) {
        const Extent here = {-1, int(slots.size()), int(slot.dims.size())};
        slot.dims.push_back(extent_of(dim, attributes, suffix, here, symbols));
      }
      slots.push_back(slot);
    }
  }
  return slots;
}

void check(const std::vector<Slot>& slots, const bf_tensor* inputs, const bf_tensor* given,
           int count, bool sizes_known) {
  using std::to_string;
  if (count != int(slots.size()) || !given) {
    throw std::invalid_argument("expected " + to_string(slots.size()) + " tensors, starting with " +
                                slots[0].name + ", not " + to_string(count));
  }
  for (int index = 0; index < count; ++index) {
    const Slot& slot = slots[index];
    const bf_tensor& tensor = given[index];
    if (tensor.rank != int(slot.dims.size())) {
      throw std::invalid_argument(slot.name + " must have rank " + to_string(slot.dims.size()));
    }
    if (!slot.accepts(tensor.type, tensor.layout)) {
      throw std::invalid_argument(slot.name + " has an unsupported type or layout");
    }
    for (int axis = 0; axis < tensor.rank; ++axis) {
      const Extent& extent = slot.dims[axis];
      const int64_t size = tensor.dims[axis];
      const int64_t want = extent.is_fixed() ? extent.size : inputs[extent.input].dims[extent.axis];
      if (!sizes_known && (size == -1 || want == -1)) continue;
      if (size != want || size < 0 || size > INT32_MAX) {
        throw std::invalid_argument(slot.name + " has size " + to_string(size) + " on axis " +
                                    to_string(axis) +
                                    (size == want ? ", out of range" : ", not " + to_string(want)));
      }
    }
  }
}

}  // namespace

bool Slot::accepts(bf_type given_type, bf_layout layout) const {
  if (given_type == BF_FLOAT16 && layout == BF_HWC8) return type == TypeRule::kMap;
  if (given_type == BF_FLOAT16 && layout == BF_LINEAR) {
    return type == TypeRule::kMap || type == TypeRule::kFloat;
  }
  return layout == BF_LINEAR && given_type == (type == TypeRule::kInt32 ? BF_INT32 : BF_FLOAT32);
}

Signature::Signature(const OpSchema& schema, const Attributes& attributes) {
  Symbols symbols;
  inputs = slots_of(schema.inputs, attributes, symbols);
  outputs = slots_of(schema.outputs, attributes, symbols);
}

void Signature::check_declared(const bf_tensor* given, int count) const {
  check(inputs, given, given, count, false);
}

void Signature::check_inputs(const bf_tensor* given, int count) const {
  check(inputs, given, given, count, true);
}

void Signature::check_outputs(const bf_tensor* given_inputs, const bf_tensor* given,
                              int count) const {
  check(outputs, given_inputs, given, count, true);
}

}  // namespace boxforge
