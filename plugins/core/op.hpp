// An op ready to run. The C interface and the TensorRT adapter are thin layers over this.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "core/signature.hpp"

namespace boxforge {

// Gets tensors that the signature has checked. Keeps no state between calls.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual size_t workspace_size(const bf_tensor* inputs) const = 0;
  virtual void run(const bf_tensor* inputs, const bf_tensor* outputs, void* workspace,
                   void* stream) const = 0;
};

// Immutable, so threads and contexts may share one. Failures throw std::exception.
class Op {
 public:
  Op(std::string_view name, const std::vector<bf_field>& fields);

  size_t workspace_size(const bf_tensor* inputs, int input_count) const;
  void run(const bf_tensor* inputs, int input_count, const bf_tensor* outputs, int output_count,
           void* workspace, void* stream) const;

  const OpSchema& schema;
  const Attributes attributes;
  const Signature signature;

 private:
  std::unique_ptr<const Kernel> kernel_;
};

}  // namespace boxforge
