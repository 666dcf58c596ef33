// The tensors of one node: their types, layouts and shapes, given its attributes.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "core/attributes.hpp"

namespace boxforge {

// A fixed size, that of the first input dimension with the same symbol, or an operation on two.
struct Extent {
  int64_t size = -1;
  int input = -1, axes_after = -1;
  Operation operation = {};
  std::vector<Extent> operands = {};
};

struct Slot {
  std::string name;
  TypeRule type;
  std::vector<Extent> dims;
  bool has_leading_axes = false;

  bool accepts(bf_type given_type, bf_layout layout) const;
  void check_rank(int rank) const;
};

class Signature {
 public:
  Signature(const OpSchema& schema, const Attributes& attributes);

  // These throw std::invalid_argument. A size of -1, not known yet, passes only `check_declared`.
  void check_declared(const bf_tensor* given, int count) const;
  void check_inputs(const bf_tensor* given, int count) const;
  void check_outputs(const bf_tensor* given_inputs, const bf_tensor* given, int count) const;

  // With no data.
  bf_tensor output_for(const bf_tensor* given_inputs, int index) const;

  // The input whose type `slot` must have, or -1.
  int type_source(const Slot& slot) const {
    return slot.type == TypeRule::kFloat ? float_source_ : -1;
  }

  template <class TypeOfInput>
  bf_type output_type(int index, TypeOfInput type_of_input) const {
    const Slot& slot = outputs.at(index);
    return type_source(slot) < 0 ? fixed_type(slot.type) : type_of_input(type_source(slot));
  }

  // Fills `shape` and returns its rank. `Sizes` works on numbers or on TensorRT's expressions.
  template <class Sizes>
  int shape_of(const Slot& slot, const Sizes& sizes, typename Sizes::Size* shape) const {
    const int leading = slot.has_leading_axes
                            ? sizes.rank(leading_source_) - int(inputs[leading_source_].dims.size())
                            : 0;
    if (leading + slot.dims.size() > BF_MAX_RANK) {
      throw std::invalid_argument(slot.name + " would have too many axes");
    }
    int rank = 0;
    for (; rank < leading; ++rank) shape[rank] = sizes.size(leading_source_, rank);
    for (const Extent& extent : slot.dims) shape[rank++] = size_of(extent, sizes);
    return rank;
  }

  std::vector<Slot> inputs, outputs;

 private:
  struct Range {
    std::string symbol;
    Extent extent;
    int64_t low, high;
  };
  class Reader;

  template <class Sizes>
  static typename Sizes::Size size_of(const Extent& extent, const Sizes& sizes) {
    if (!extent.operands.empty()) {
      return sizes.combine(extent.operation, size_of(extent.operands[0], sizes),
                           size_of(extent.operands[1], sizes));
    }
    if (extent.input < 0) return sizes.constant(extent.size);
    return sizes.size(extent.input, sizes.rank(extent.input) - 1 - extent.axes_after);
  }

  static bf_type fixed_type(TypeRule rule);
  void check(const std::vector<Slot>& slots, const bf_tensor* given_inputs, const bf_tensor* given,
             int count, bool sizes_known) const;

  std::vector<Range> ranges_;
  int leading_source_ = -1, float_source_ = -1;

  friend struct Slot;
};

}  // namespace boxforge
