// A stack to run on, announced to the sanitizers. ThreadSanitizer sees each fiber as a thread that
// nothing orders but the `release` and `acquire` calls below.
#pragma once

#include <sys/mman.h>

#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "stack_switch.hpp"

#ifdef EXECUTOR_ADDRESS
#include <sanitizer/asan_interface.h>
#endif
#ifdef EXECUTOR_THREAD
#include <sanitizer/tsan_interface.h>
extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);
#endif

namespace cpu_executor {
namespace {

#ifdef EXECUTOR_THREAD
constexpr bool kDetectsRaces = true;
inline void release(void* token) { __tsan_release(token); }
inline void acquire(void* token) { __tsan_acquire(token); }

// Hides the scheduler's own bookkeeping.
struct Unobserved {
  Unobserved() { AnnotateIgnoreWritesBegin(__FILE__, __LINE__); }
  ~Unobserved() { AnnotateIgnoreWritesEnd(__FILE__, __LINE__); }
};

// Making a fiber costs ThreadSanitizer a megabyte. Launches are ordered, so sharing fibers between
// them hides no race.
thread_local struct SpareIdentities {
  ~SpareIdentities() {
    for (void* identity : all) __tsan_destroy_fiber(identity);
  }

  void* take() {
    if (all.empty()) return __tsan_create_fiber(0);
    void* const identity = all.back();
    all.pop_back();
    return identity;
  }

  std::vector<void*> all;
} spare_identities;
#else
constexpr bool kDetectsRaces = false;
inline void release(void*) {}
inline void acquire(void*) {}
struct [[maybe_unused]] Unobserved {};
#endif

// Kept for later launches, except from ThreadSanitizer, which would remember the last owner.
class Stack {
 public:
#if defined(EXECUTOR_ADDRESS) || defined(EXECUTOR_THREAD)
  static constexpr size_t kSize = 128 * 1024, kGuard = 0;  // A sanitizer prints its report on it.
#else
  static constexpr size_t kSize = 640 * 1024, kGuard = 64 * 1024;  // A GPU thread has 512 KiB.
#endif

  Stack() {
    if (!kDetectsRaces) {
      const std::lock_guard<std::mutex> lock(spare_mutex_);
      if ((bottom = spare_)) spare_ = next_spare();
    }
    if (bottom) return;
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
    bottom = static_cast<char*>(mmap(nullptr, kSize, PROT_READ | PROT_WRITE, kFlags, -1, 0));
    if (bottom == MAP_FAILED) throw std::bad_alloc();
    if (kGuard) mprotect(bottom, kGuard, PROT_NONE);
  }
  Stack(const Stack&) = delete;

  ~Stack() {
    if (kDetectsRaces) {
      munmap(bottom, kSize);
      return;
    }
    const std::lock_guard<std::mutex> lock(spare_mutex_);
    next_spare() = spare_;
    spare_ = bottom;
  }

  // Staggered, or the tops of all stacks would compete for the same lines of the cache.
  char* top() const {
    return bottom + kSize - 64 * (reinterpret_cast<size_t>(bottom) / kSize % 48);
  }

  char* bottom = nullptr;

 private:
  char*& next_spare() { return reinterpret_cast<char**>(top())[-1]; }

  static inline std::mutex spare_mutex_;
  static inline char* spare_ = nullptr;
};

class Fiber {
 public:
  // `entry` must call `arrive` first, and must never return.
  explicit Fiber(void (*entry)()) : context_(first_frame(stack_.top(), entry)) {}

  ~Fiber() {
#ifdef EXECUTOR_THREAD
    if (identity_) __tsan_destroy_fiber(identity_);
#endif
#ifdef EXECUTOR_ADDRESS
    __asan_unpoison_memory_region(context_, stack_.top() - static_cast<char*>(context_));
#endif
  }

  void keep_for_a_later_launch() {
#ifdef EXECUTOR_THREAD
    spare_identities.all.push_back(std::exchange(identity_, nullptr));
#endif
  }

  void resume() {
#ifdef EXECUTOR_THREAD
    __tsan_switch_to_fiber(identity_, __tsan_switch_to_fiber_no_sync);
#endif
#ifdef EXECUTOR_ADDRESS
    void* fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, stack_.bottom, Stack::kSize);
#endif
    cpu_executor_switch(&scheduler_, context_);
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
    cpu_executor_switch(&context_, scheduler_);
    arrive();
  }

  void arrive() {
#ifdef EXECUTOR_ADDRESS
    __sanitizer_finish_switch_fiber(fake_stack_, &scheduler_stack_, &scheduler_stack_size_);
#endif
  }

 private:
  Stack stack_;
  void *context_, *scheduler_ = nullptr;
#ifdef EXECUTOR_THREAD
  void* identity_ = spare_identities.take();
  void* scheduler_identity_ = __tsan_get_current_fiber();
#endif
#ifdef EXECUTOR_ADDRESS
  void* fake_stack_ = nullptr;
  const void* scheduler_stack_ = nullptr;
  size_t scheduler_stack_size_ = 0;
#endif
};

}  // namespace
}  // namespace cpu_executor
