// The executor for users' ops. From executor_guard_begin to executor_guard_end it notes the first
// thing that a host allows and a GPU does not. At other times it changes nothing.
#include "device_guard.hpp"

#include <signal.h>

#include <map>

// The calls that reach device memory are wrapped below.
#define run_grid plain_run_grid
#define cudaMalloc plain_malloc
#define cudaFree plain_free
#define cudaMemcpy plain_memcpy
#define cudaMemsetAsync plain_memset
#include "executor.cpp"
#undef run_grid
#undef cudaMalloc
#undef cudaFree
#undef cudaMemcpy
#undef cudaMemsetAsync

namespace cpu_executor {

// These three are also in boxforge/op_checks/device_guard.py.
enum BreachKind { kHostAccess = 1, kHostPointer, kMisaligned };

struct Span {
  uintptr_t start, size;  // It starts a page, and shares none.
};

struct Breach {
  int64_t kind, index, offset, alignment, line;
  const char* file;
};

// What a compiler's -fsanitize=alignment tells of an access.
struct CheckedAccess {
  const char* file;
  uint32_t line, column;
  const void* type;
  unsigned char log_alignment;
};

namespace {

thread_local struct {
  const Span* spans;
  int count, accesses;
  uintptr_t margin;
  bool is_in_grid;
  Breach breach;
} guard;

struct sigaction earlier_action;

// A kernel's init may take memory of its own. Never destroyed, as an op may outlive it.
std::mutex allocations_mutex;
auto& allocations = *new std::map<uintptr_t, size_t>;

void note(const Breach& breach) {
  if (!guard.breach.kind) guard.breach = breach;
}

void protect(int access) {
  for (int at = 0; at < guard.count; ++at) {
    mprotect(reinterpret_cast<void*>(guard.spans[at].start), guard.spans[at].size, access);
  }
}

// The buffer that it is in or near, or -1. A kernel may well be given `x - 1`.
int buffer_at(const volatile void* address) {
  for (int at = 0; at < guard.count; ++at) {
    const uintptr_t first = guard.spans[at].start - guard.margin;
    if (uintptr_t(address) - first <= guard.spans[at].size + 2 * guard.margin) return at;
  }
  return -1;
}

bool is_allocated(const volatile void* address) {
  const std::lock_guard<std::mutex> lock(allocations_mutex);
  for (const auto& [start, size] : allocations) {
    if (uintptr_t(address) - start <= size) return true;
  }
  return false;
}

// The access is made again on return. If the guard did not cause the fault, it then crashes.
void on_fault(int, siginfo_t* fault, void*) {
  if (const int index = buffer_at(fault->si_addr); index >= 0 && !guard.accesses) {
    note({kHostAccess, index, 0, 0, 0, nullptr});
    ++guard.accesses;
    protect(PROT_READ | PROT_WRITE);
  } else {
    sigaction(SIGSEGV, &earlier_action, nullptr);
  }
}

}  // namespace

DeviceAccess::DeviceAccess() {
  if (guard.accesses++ == 0) protect(PROT_READ | PROT_WRITE);
}

DeviceAccess::~DeviceAccess() {
  if (--guard.accesses == 0) protect(PROT_NONE);
}

void check_pointer(const volatile void* pointer, int position) {
  if (!guard.count || !pointer || buffer_at(pointer) >= 0 || is_allocated(pointer)) return;
  note({kHostPointer, position, 0, 0, 0, nullptr});
  throw std::runtime_error("a kernel was given a pointer to host memory");
}

void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  const DeviceAccess access;
  struct InGrid {
    InGrid() { guard.is_in_grid = true; }
    ~InGrid() { guard.is_in_grid = false; }
  } const in_grid;
  plain_run_grid(grid, block, kernel);
}

void run_grid(dim3 grid, unsigned threads, const std::function<void()>& kernel) {
  run_grid(grid, dim3(threads), kernel);
}

// In place of the sanitizer's library. Only buffers count: a GPU lays out variables in its own way.
extern "C" void __ubsan_handle_type_mismatch_v1(void* checked, void* address) {
  const int index = buffer_at(address);
  if (index < 0 || !guard.is_in_grid) return;
  const auto& access = *static_cast<const CheckedAccess*>(checked);
  const auto offset = int64_t(uintptr_t(address) - guard.spans[index].start);
  note({kMisaligned, index, offset, 1 << access.log_alignment, access.line, access.file});
  // The access could crash, and the caller expects no exception. This has the scheduler throw one.
  for (;;) warp_barrier(0, int(access.line));
}

extern "C" __attribute__((visibility("default"))) void executor_guard_begin(const Span* spans,
                                                                            int count,
                                                                            size_t margin) {
  guard = {spans, count, 0, margin, false, {}};
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, &earlier_action);
  protect(PROT_NONE);
}

extern "C" __attribute__((visibility("default"))) void executor_guard_end(Breach* breach) {
  protect(PROT_READ | PROT_WRITE);
  sigaction(SIGSEGV, &earlier_action, nullptr);
  *breach = guard.breach;
  guard = {};
}

}  // namespace cpu_executor

cudaError_t cudaMalloc(void** pointer, size_t size) {
  const cudaError_t status = plain_malloc(pointer, size);
  const std::lock_guard<std::mutex> lock(cpu_executor::allocations_mutex);
  if (status == cudaSuccess) cpu_executor::allocations[uintptr_t(*pointer)] = size;
  return status;
}

cudaError_t cudaFree(void* pointer) {
  const std::lock_guard<std::mutex> lock(cpu_executor::allocations_mutex);
  cpu_executor::allocations.erase(uintptr_t(pointer));
  return plain_free(pointer);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  const cpu_executor::DeviceAccess access;
  return plain_memcpy(to, from, size, kind);
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t stream) {
  const cpu_executor::DeviceAccess access;
  return plain_memset(pointer, value, size, stream);
}
