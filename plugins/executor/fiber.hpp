// A stack to run on, announced to the sanitizers. ThreadSanitizer sees each fiber as a thread that
// nothing orders but the `release` and `acquire` calls below.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <new>

#ifdef EXECUTOR_ADDRESS
#include <sanitizer/asan_interface.h>
#endif
#ifdef EXECUTOR_THREAD
#include <sanitizer/tsan_interface.h>
extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);
#endif

namespace cpu_executor {

#ifdef EXECUTOR_THREAD
constexpr bool kDetectsRaces = true;
inline void release(void* token) { __tsan_release(token); }
inline void acquire(void* token) { __tsan_acquire(token); }

// Hides the scheduler's own bookkeeping.
struct Unobserved {
  Unobserved() { AnnotateIgnoreWritesBegin(__FILE__, __LINE__); }
  ~Unobserved() { AnnotateIgnoreWritesEnd(__FILE__, __LINE__); }
};
#else
constexpr bool kDetectsRaces = false;
inline void release(void*) {}
inline void acquire(void*) {}
struct [[maybe_unused]] Unobserved {};
#endif

class Fiber {
 public:
  Fiber()
      : stack_(
            mmap(nullptr, kStackSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (stack_ == MAP_FAILED) throw std::bad_alloc();
  }
  Fiber(const Fiber&) = delete;

  ~Fiber() {
#ifdef EXECUTOR_THREAD
    __tsan_destroy_fiber(identity_);
#endif
#ifdef EXECUTOR_ADDRESS
    __asan_unpoison_memory_region(stack_, kStackSize);
#endif
    munmap(stack_, kStackSize);
  }

  // `entry` must call `arrive` first, and must end in `suspend` rather than return.
  void prepare(void (*entry)()) {
#ifdef EXECUTOR_ADDRESS
    __asan_unpoison_memory_region(stack_, kStackSize);
#endif
    getcontext(&context_);
    context_.uc_stack = {stack_, 0, kStackSize};
    makecontext(&context_, entry, 0);
    context_.uc_stack = {};  // Or AddressSanitizer forgets this stack's red zones at each switch.
  }

  void resume() {
#ifdef EXECUTOR_THREAD
    __tsan_switch_to_fiber(identity_, __tsan_switch_to_fiber_no_sync);
#endif
#ifdef EXECUTOR_ADDRESS
    void* fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, stack_, kStackSize);
#endif
    swapcontext(&scheduler_, &context_);
#ifdef EXECUTOR_ADDRESS
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
  }

  void suspend() {
#ifdef EXECUTOR_THREAD
    __tsan_switch_to_fiber(scheduler_identity_, __tsan_switch_to_fiber_no_sync);
#endif
#ifdef EXECUTOR_ADDRESS
    __sanitizer_start_switch_fiber(&fake_stack_, scheduler_stack_, scheduler_stack_size_);
#endif
    swapcontext(&context_, &scheduler_);
    arrive();
  }

  void arrive() {
#ifdef EXECUTOR_ADDRESS
    __sanitizer_finish_switch_fiber(fake_stack_, &scheduler_stack_, &scheduler_stack_size_);
#endif
  }

 private:
  static constexpr size_t kStackSize = 128 * 1024;  // A sanitizer prints its report on it.

  void* stack_;
  ucontext_t context_{}, scheduler_{};
#ifdef EXECUTOR_THREAD
  void* identity_ = __tsan_create_fiber(0);
  void* scheduler_identity_ = __tsan_get_current_fiber();
#endif
#ifdef EXECUTOR_ADDRESS
  void* fake_stack_ = nullptr;
  const void* scheduler_stack_ = nullptr;
  size_t scheduler_stack_size_ = 0;
#endif
};

}  // namespace cpu_executor
