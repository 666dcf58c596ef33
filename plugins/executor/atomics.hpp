// Atomics and fences. Each lets another thread go first, so that their order varies with the seed
// and a loop that waits on one makes progress.
#pragma once

#include "executor.hpp"

namespace cpu_executor {

// Returns the old value.
template <class Value, class Change>
Value update(Value* address, Change change) {
  yield();
  Value old, changed;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  do {
    changed = change(old);
  } while (!__atomic_compare_exchange(address, &old, &changed, false, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED));
  return old;
}

template <class Value>
Value wrapping_sum(Value a, Value b) {
  __builtin_add_overflow(a, b, &a);
  return a;
}

}  // namespace cpu_executor

// Only the overloads that CUDA has, so that what compiles here compiles there.
#define EXECUTOR_ATOMIC(name, T, result)                                                       \
  inline T name(T* address, T value) {                                                         \
    return cpu_executor::update(address, [=]([[maybe_unused]] T old) -> T { return result; }); \
  }
#define EXECUTOR_ORDER_AND_BITS(T)                           \
  EXECUTOR_ATOMIC(atomicMin, T, (value < old ? value : old)) \
  EXECUTOR_ATOMIC(atomicMax, T, (value > old ? value : old)) \
  EXECUTOR_ATOMIC(atomicAnd, T, (old & value))               \
  EXECUTOR_ATOMIC(atomicOr, T, (old | value))                \
  EXECUTOR_ATOMIC(atomicXor, T, (old ^ value))
#define EXECUTOR_INTEGER_ATOMICS(T)                                                             \
  EXECUTOR_ORDER_AND_BITS(T)                                                                    \
  EXECUTOR_ATOMIC(atomicAdd, T, cpu_executor::wrapping_sum(old, value))                         \
  EXECUTOR_ATOMIC(atomicExch, T, value)                                                         \
  inline T atomicCAS(T* address, T expected, T value) {                                         \
    return cpu_executor::update(address, [=](T old) { return old == expected ? value : old; }); \
  }

EXECUTOR_INTEGER_ATOMICS(int)
EXECUTOR_INTEGER_ATOMICS(unsigned)
EXECUTOR_INTEGER_ATOMICS(unsigned long long)
EXECUTOR_ORDER_AND_BITS(long long)
EXECUTOR_ATOMIC(atomicSub, int, int(unsigned(old) - unsigned(value)))
EXECUTOR_ATOMIC(atomicSub, unsigned, old - value)
EXECUTOR_ATOMIC(atomicInc, unsigned, (old >= value ? 0 : old + 1))
EXECUTOR_ATOMIC(atomicDec, unsigned, (old == 0 || old > value ? value : old - 1))
EXECUTOR_ATOMIC(atomicAdd, float, old + value)
EXECUTOR_ATOMIC(atomicAdd, double, old + value)
EXECUTOR_ATOMIC(atomicExch, float, value)
#undef EXECUTOR_INTEGER_ATOMICS
#undef EXECUTOR_ORDER_AND_BITS
#undef EXECUTOR_ATOMIC

// One host thread runs the whole grid, so every write is already visible to all of it.
inline void __threadfence() { cpu_executor::yield(); }
inline void __threadfence_block() { cpu_executor::yield(); }
inline void __threadfence_system() { cpu_executor::yield(); }
