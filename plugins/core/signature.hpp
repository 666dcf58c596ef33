// The tensors of one node: their types, layouts and shapes, given its attributes.
#pragma once

#include <string>
#include <vector>

#include "core/attributes.hpp"

namespace boxforge {

// A fixed size, or that of the first input dimension with the same symbol.
struct Extent {
  int64_t size = -1;
  int input = -1, axis = -1;

  bool is_fixed() const { return input < 0; }
};

struct Slot {
  std::string name;
  TypeRule type;
  std::vector<Extent> dims;

  bool accepts(bf_type given_type, bf_layout layout) const;
};

class Signature {
 public:
  Signature(const OpSchema& schema, const Attributes& attributes);

  // These throw std::invalid_argument. A size of -1, not known yet, passes only `check_declared`.
  void check_declared(const bf_tensor* given, int count) const;
  void check_inputs(const bf_tensor* given, int count) const;
  void check_outputs(const bf_tensor* given_inputs, const bf_tensor* given, int count) const;

  std::vector<Slot> inputs, outputs;
};

}  // namespace boxforge
