// Hands out workspace. Without a base it only measures, so one function serves for both.
#pragma once

#include <cstddef>

namespace boxforge {

class Workspace {
 public:
  explicit Workspace(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  template <class Element>
  Element* take(size_t count) {
    constexpr size_t kAlignment = 256;
    const size_t start = (used_ + kAlignment - 1) / kAlignment * kAlignment;
    used_ = start + count * sizeof(Element);
    return base_ ? reinterpret_cast<Element*>(base_ + start) : nullptr;
  }

  size_t used() const { return used_; }

 private:
  char* base_;
  size_t used_ = 0;
};

}  // namespace boxforge
