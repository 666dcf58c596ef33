// Under check-op, host memory stands for a GPU's, and these keep the two apart.
#pragma once

#include <type_traits>

namespace cpu_executor {

// While one lives, the guarded buffers can be read and written.
struct DeviceAccess {
  DeviceAccess();
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
};

// Throws if a GPU could not follow it.
void check_pointer(const volatile void* pointer, int position);

template <class Argument>
void check_argument([[maybe_unused]] const Argument& argument, [[maybe_unused]] int position) {
  if constexpr (std::is_pointer_v<Argument> &&
                std::is_convertible_v<Argument, const volatile void*>) {
    check_pointer(argument, position);
  }
}

template <class... Arguments>
void check_arguments(const Arguments&... arguments) {
  [[maybe_unused]] int position = 0;
  (check_argument(arguments, ++position), ...);
}

}  // namespace cpu_executor
