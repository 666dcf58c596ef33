// An op ready to run. The C interface and the TensorRT adapter are thin layers over this.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "core/kernel.hpp"

namespace boxforge {

// Immutable, so threads and contexts may share one. Failures throw std::exception.
class Op {
 public:
  // `fields` are the attributes, and perhaps kWorkspaceField. Without that, the newest applies.
  Op(std::string_view name, const std::vector<bf_field>& fields);

  // All that makes the same op again. They point into this object.
  std::vector<bf_field> fields() const;

  Plan prepare(const bf_tensor* inputs, int input_count, bool general_only) const;
  // Enough for the fast kernel and for the general one.
  size_t workspace_size(const bf_tensor* inputs, int input_count) const;
  void run(const bf_tensor* inputs, int input_count, const bf_tensor* outputs, int output_count,
           void* workspace, void* stream, const bf_run_options& options = {}) const;

  const OpSchema& schema;
  const Attributes attributes;
  const Signature signature;

 private:
  const int32_t workspace_revision_;
  std::unique_ptr<const Kernel> kernel_;
};

}  // namespace boxforge
