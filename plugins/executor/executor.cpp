// The executor's one translation unit: the calls that kernels and the host make.
#include "executor.hpp"

#include <cstdlib>

#include "scheduler.hpp"

namespace cpu_executor {
namespace {

thread_local Random random_order;
thread_local int stream_operations = 0, barriers_passed = 0, multiprocessors = 6;

bool fits(dim3 size, dim3 limit) {
  return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;
}

uint64_t volume(dim3 size) { return uint64_t(size.x) * size.y * size.z; }

uint64_t warp_step(Request request, unsigned mask, uint64_t value, int source_lane, int line) {
  Scheduler& scheduler = *Scheduler::active;
  Worker& worker = *scheduler.current;
  worker.mask = mask;
  worker.value = value;
  worker.source_lane = source_lane;
  return scheduler.wait_for(request, line).result;
}

}  // namespace

void yield() { Scheduler::active->wait_for(Request::kYield); }

void trap(const char* problem, int line) {
  Worker& worker = *Scheduler::active->current;
  worker.line = line;
  fail(problem, worker);
}

void* shared_memory(size_t size) {
  Scheduler& scheduler = *Scheduler::active;
  std::vector<char>& shared = scheduler.memory->shared;
  if (shared.empty()) {
    Unobserved bookkeeping;
    shared.resize(size);
    scheduler.random.poison(shared.data(), size);
  }
  if (shared.size() != size) trap("a kernel may have only one type of shared storage", 0);
  return shared.data();
}

unsigned block_barrier(bool vote, int line) {
  Scheduler& scheduler = *Scheduler::active;
  Worker& worker = *scheduler.current;
  void* token = &scheduler.memory->barrier_tokens[worker.barriers++ % 2];
  worker.value = vote;
  release(token);
  scheduler.wait_for(Request::kBarrier, line);
  acquire(token);
  return unsigned(worker.result);
}

void warp_barrier(unsigned mask, int line) {
  Scheduler& scheduler = *Scheduler::active;
  Worker& worker = *scheduler.current;
  void* token = &scheduler.memory->warp_tokens[worker.place.flat / 32][worker.warp_barriers++ % 2];
  release(token);
  warp_step(Request::kWarpBarrier, mask, 0, 0, line);
  acquire(token);
}

unsigned warp_vote(unsigned mask, bool vote, int line) {
  return unsigned(warp_step(Request::kVote, mask, vote, 0, line));
}

uint64_t warp_shuffle(unsigned mask, uint64_t value, int source_lane, int line) {
  return warp_step(Request::kShuffle, mask, value, source_lane, line);
}

void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  if (!fits(grid, {INT32_MAX, 65535, 65535}) || !fits(block, {1024, 1024, 64}) ||
      volume(block) > 1024) {
    throw std::runtime_error("invalid launch configuration");
  }
  ++stream_operations;
  gridDim = grid;
  blockDim = block;
  Unobserved bookkeeping;
  Scheduler scheduler(kernel, random_order);
  visit_shuffled(volume(grid), random_order, [&](uint64_t flat) {
    const uint64_t row = flat / grid.x;
    blockIdx = {unsigned(flat % grid.x), unsigned(row % grid.y), unsigned(row / grid.y)};
    scheduler.run_block();
  });
  barriers_passed = int(unsigned(barriers_passed) + scheduler.barriers_passed);
}

void run_grid(dim3 grid, unsigned threads, const std::function<void()>& kernel) {
  run_grid(grid, dim3(threads), kernel);
}

}  // namespace cpu_executor

const char* cudaGetErrorString(cudaError_t) { return "out of memory"; }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = cpu_executor::multiprocessors;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return posix_memalign(pointer, 256, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  ++cpu_executor::stream_operations;
  if (size > 0) std::memcpy(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t) {
  ++cpu_executor::stream_operations;
  std::memset(pointer, value, size);
  return cudaSuccess;
}

void executor_seed(unsigned seed) { cpu_executor::random_order.state = seed; }
void executor_multiprocessors(int count) { cpu_executor::multiprocessors = count; }
int executor_take_stream_operations() { return std::exchange(cpu_executor::stream_operations, 0); }
int executor_take_barriers() { return std::exchange(cpu_executor::barriers_passed, 0); }
