// How each NMS op finds its scores and boxes in its input tensors.
#pragma once

#include "core/kernels.hpp"

namespace boxforge {

// The raw maps of a head. The constructor and `merits` throw std::invalid_argument, for the same
// faults as boxforge/ops/head_checks.py.
class HeadInputs {
 public:
  explicit HeadInputs(const Attributes& attributes);

  int count() const { return role_count_ * coding_.level_count; }
  bool merits_are_logits() const { return !has_objectness_; }
  // Checks the channels of every map, so it must come before `boxes`.
  Merits merits(const bf_tensor* inputs) const;
  HeadBoxes boxes(const bf_tensor* inputs, const Merits& merits) const;

 private:
  // What a map gives, and from which channels of each slot. A count of 0 is the rest of the slot.
  struct Role {
    const char* name;
    int first_channel, channel_count;
  };

  void check_channels(const Role& role, int level, int64_t channels) const;
  int64_t classes_of(const bf_tensor* inputs, int level) const;
  const bf_tensor& tensor_of(const bf_tensor* inputs, int role, int level) const;
  Map map_of(const bf_tensor* inputs, int role, int level) const;

  HeadBoxes coding_{};
  Role roles_[4] = {};  // In the order of the inputs.
  int role_count_ = 0, slots_;
  bool has_objectness_;
  float score_power_;
};

class DecodedInputs {
 public:
  explicit DecodedInputs(const Attributes&) {}

  int count() const { return 2; }
  bool merits_are_logits() const { return false; }
  Merits merits(const bf_tensor* inputs) const;
  GivenBoxes boxes(const bf_tensor* inputs, const Merits& merits) const;
};

}  // namespace boxforge
