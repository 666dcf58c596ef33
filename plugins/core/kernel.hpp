// The life cycle of every op's kernel: init, prepare, run. It knows no CUDA and no TensorRT.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/signature.hpp"

namespace boxforge {

using Tiling = bf_tiling;

// An engine stores the size of its workspace, so a kernel may ask for more only under a new
// revision. The revision is stored beside the attributes, in a field that no attribute can be named
// like.
constexpr char kWorkspaceField[] = "boxforge.workspace";
constexpr int32_t kFirstWorkspaceRevision = 1, kWorkspaceRevision = 2;

// The launches, counted from 0, from the first that writes a buffer to the last that reads it.
struct Lifetime {
  int32_t first = 0, last = BF_MAX_STEPS - 1;
};

class TensorShape {
 public:
  explicit TensorShape(const bf_tensor& tensor) : tensor_(tensor) {}

  bf_type type() const { return tensor_.type; }
  int rank() const { return tensor_.rank; }
  // -1 is the last axis.
  int64_t dim(int axis) const;
  // The number of elements: in all, or in the axes before `axis`.
  int64_t size() const { return size_before(rank()); }
  int64_t size_before(int axis) const;

 private:
  bf_tensor tensor_;
};

// What `prepare` fills in. It allocates nothing, and throws std::invalid_argument.
class Plan {
 public:
  Plan(const Signature& signature, const bf_tensor* inputs, bool general_only,
       int32_t workspace_revision);

  TensorShape input(int index) const;
  TensorShape output(int index) const;
  const bf_tensor* inputs() const { return inputs_; }
  int32_t workspace_revision() const { return workspace_revision_; }

  // Chooses the fast kernel `name` if it `suits`, and says whether it did. That kernel may count
  // on tensors that are aligned to 16 bytes.
  bool choose_fast(const char* name, bool suits);
  bool is_fast() const { return is_fast_; }

  // Each adds a launch: over `count` elements, or as worked out by hand.
  void tile(int64_t count, int64_t block = 256, int64_t per_thread = 4);
  void tile(const Tiling& tiling);

  // Buffers whose lifetimes do not meet share memory. `name` must be a literal.
  template <class Element>
  void scratch(const char* name, int64_t count, Lifetime lifetime = {}) {
    add_scratch(name, count, sizeof(Element), lifetime);
  }

  const bf_plan& described() const { return plan_; }

 private:
  void add_scratch(const char* name, int64_t count, size_t element_size, Lifetime lifetime);

  const Signature& signature_;
  const bf_tensor* inputs_;
  int32_t workspace_revision_;
  bool general_only_, is_fast_ = false;
  bf_plan plan_;
};

// The type code of a tensor's element. kernel.cuh adds that of `half`.
template <class Element>
constexpr bf_type kTypeOf = std::is_same_v<Element, float>     ? BF_FLOAT32
                            : std::is_same_v<Element, int32_t> ? BF_INT32
                            : std::is_same_v<Element, int8_t>  ? BF_INT8
                                                               : BF_OTHER_TYPE;

// What `run` gets. Asking for a tensor as another type than it has is an error.
class Call {
 public:
  Call(const Plan& plan, const bf_tensor* outputs, void* workspace, void* stream,
       const bf_run_options& options)
      : plan_(plan), outputs_(outputs), workspace_(workspace), stream_(stream), options_(options) {}

  const Plan& plan() const { return plan_; }
  bool is_fast() const { return plan_.is_fast(); }
  void* stream() const { return stream_; }
  const bf_tensor* inputs() const { return plan_.inputs(); }
  const bf_tensor* outputs() const { return outputs_; }

  template <class Element>
  const Element* input(int index) const {
    check_type(plan_.input(index), kTypeOf<Element>, "input", index);
    return static_cast<const Element*>(inputs()[index].data);
  }

  template <class Element>
  Element* output(int index) const {
    check_type(plan_.output(index), kTypeOf<Element>, "output", index);
    return static_cast<Element*>(outputs_[index].data);
  }

  template <class Element>
  Element* scratch(const char* name) const {
    return static_cast<Element*>(find_scratch(name));
  }

  // For `launch` in kernel.cuh.
  const Tiling& next_tiling() const;
  void finish_launch();
  void check_is_finished() const;

 private:
  static void check_type(const TensorShape& tensor, bf_type asked, const char* side, int index);
  void* find_scratch(const char* name) const;

  const Plan& plan_;
  const bf_tensor* outputs_;
  void *workspace_, *stream_;
  const bf_run_options& options_;
  int32_t launches_ = 0;
};

// Its constructor is the init: it takes the Attributes, once. After that it does not change, so
// threads and contexts share it. It gets only tensors that suit the declaration.
class Kernel {
 public:
  virtual ~Kernel() = default;
  // It may read shapes and types but no data, and throws to refuse them. Scratch must not shrink
  // as a shape grows, since TensorRT reserves it for the largest.
  virtual void prepare(Plan& plan) const = 0;
  // It must not allocate or synchronise.
  virtual void run(Call& call) const = 0;
};

// A kernel with no attributes needs no constructor.
template <class Own>
std::unique_ptr<Kernel> make_kernel([[maybe_unused]] const Attributes& attributes) {
  if constexpr (std::is_constructible_v<Own, const Attributes&>) {
    return std::make_unique<Own>(attributes);
  } else {
    return std::make_unique<Own>();
  }
}

}  // namespace boxforge
