// The scheduler. Fibers only post requests; it alone keeps the books.
#include <algorithm>
#include <cstdlib>
#include <deque>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "cuda_runtime.h"
#include "fiber.hpp"

namespace cpu_executor {
namespace {

enum class Request { kNone, kYield, kShared, kWarp, kBarrier, kExit };

struct Thread {
  Fiber* fiber;
  unsigned index;
  Request request = Request::kNone;
  int line = 0, source_lane = 0;
  WarpStep step = WarpStep::kSync;
  unsigned mask = 0, barriers = 0, warp_syncs = 0;
  uint64_t value = 0, result = 0;
};

thread_local std::mt19937 random_order;
thread_local int stream_operations = 0, barriers_passed = 0;

class Block {
 public:
  Block(dim3 index, const std::function<void()>& kernel, void* finished)
      : index(index), kernel(kernel), finished(finished) {}

  void run(const std::vector<Fiber*>& fibers);

  const dim3 index;
  const std::function<void()>& kernel;
  void* const finished;
  Thread* current = nullptr;
  std::vector<char> shared;
  // Two of each, since a thread may reach the next barrier before another has left this one.
  uint64_t barrier_tokens[2], warp_tokens[32][2];

 private:
  void serve(Thread& thread);
  void arrive_at_barrier(Thread& thread);
  void arrive_at_warp_step(Thread& thread);
  void wake(Thread& thread) {
    thread.request = Request::kNone;
    runnable_.push_back(&thread);
  }

  std::vector<Thread> threads_;
  std::vector<Thread*> runnable_;
  size_t at_barrier_ = 0;
};

thread_local Block* block = nullptr;

[[noreturn]] void fail(const std::string& problem, const Thread& thread) {
  throw std::runtime_error(problem + " (thread " + std::to_string(thread.index) + ", line " +
                           std::to_string(thread.line) + ")");
}

Thread& wait_for(Request request, int line = 0) {
  Thread& thread = *block->current;
  thread.request = request;
  thread.line = line;
  thread.fiber->suspend();
  return thread;
}

void thread_main() {
  block->current->fiber->arrive();
  block->kernel();
  release(block->finished);
  wait_for(Request::kExit);
}

void Block::run(const std::vector<Fiber*>& fibers) {
  for (Fiber* fiber : fibers) {
    fiber->prepare(thread_main);
    threads_.push_back({fiber, unsigned(threads_.size())});
  }
  for (Thread& thread : threads_) wake(thread);
  while (!runnable_.empty()) {
    std::swap(runnable_[random_order() % runnable_.size()], runnable_.back());
    current = runnable_.back();
    runnable_.pop_back();
    current->fiber->resume();
    serve(*current);
  }
  for (const Thread& thread : threads_) {
    if (thread.request != Request::kExit) fail("deadlock: not every thread came here", thread);
  }
}

void Block::serve(Thread& thread) {
  if (thread.request == Request::kBarrier) return arrive_at_barrier(thread);
  if (thread.request == Request::kWarp) return arrive_at_warp_step(thread);
  if (thread.request == Request::kShared && shared.empty()) {
    shared.resize(thread.value);
    for (char& byte : shared) byte = char(random_order());
  } else if (thread.request == Request::kShared && shared.size() != thread.value) {
    fail("a kernel may have only one type of shared storage", thread);
  }
  if (thread.request != Request::kExit) wake(thread);
}

void Block::arrive_at_barrier(Thread& thread) {
  if (++at_barrier_ < threads_.size()) return;
  at_barrier_ = 0;
  ++barriers_passed;
  for (Thread& other : threads_) {
    if (other.line != thread.line) fail("threads wait at different barriers", other);
    wake(other);
  }
}

void Block::arrive_at_warp_step(Thread& thread) {
  Thread* const lanes = &threads_[thread.index / 32 * 32];
  const auto takes_part = [mask = thread.mask](int lane) { return mask >> lane & 1; };
  if (!takes_part(thread.index % 32)) fail("a lane is missing from its own mask", thread);
  uint64_t votes = 0;
  for (int lane = 0; lane < 32; ++lane) {
    if (!takes_part(lane)) continue;
    if (lanes[lane].request != Request::kWarp || lanes[lane].mask != thread.mask) return;
    if (lanes[lane].line != thread.line) fail("lanes wait at different warp steps", thread);
    votes |= uint64_t(lanes[lane].value != 0) << lane;
  }
  for (int lane = 0; lane < 32; ++lane) {
    if (!takes_part(lane)) continue;
    Thread& one = lanes[lane];
    const bool shuffles = one.step == WarpStep::kShuffle;
    if (shuffles && !takes_part(one.source_lane)) fail("a shuffle reads outside its mask", one);
    one.result = shuffles ? lanes[one.source_lane].value : votes;
    wake(one);
  }
}

// To be told apart, the threads of different blocks need different fibers. ThreadSanitizer can
// hold only some thousands, so the oldest make room. Without it, every block reuses the same ones.
std::vector<Fiber*> fibers_for_a_block(std::deque<Fiber>& pool, unsigned threads) {
  if (kDetectsRaces || pool.empty()) {
    while (pool.size() + threads > 4096) pool.pop_front();
    for (unsigned index = 0; index < threads; ++index) pool.emplace_back();
  }
  std::vector<Fiber*> fibers;
  for (auto fiber = pool.end() - threads; fiber != pool.end(); ++fiber) fibers.push_back(&*fiber);
  return fibers;
}

}  // namespace

dim3 thread_index() { return {block->current->index, 0, 0}; }
dim3 block_index() { return block->index; }
void yield() { wait_for(Request::kYield); }

void* shared_memory(size_t size) {
  block->current->value = size;
  wait_for(Request::kShared);
  return block->shared.data();
}

void block_barrier(int line) {
  void* token = &block->barrier_tokens[block->current->barriers++ % 2];
  release(token);
  wait_for(Request::kBarrier, line);
  acquire(token);
}

uint64_t warp_step(WarpStep step, unsigned mask, uint64_t value, int source_lane, int line) {
  Thread& thread = *block->current;
  thread.step = step;
  thread.mask = mask;
  thread.value = value;
  thread.source_lane = source_lane;
  if (step != WarpStep::kSync) return wait_for(Request::kWarp, line).result;
  void* token = &block->warp_tokens[thread.index / 32][thread.warp_syncs++ % 2];
  release(token);
  wait_for(Request::kWarp, line);
  acquire(token);
  return 0;
}

void run_grid(dim3 grid, unsigned threads, const std::function<void()>& kernel) {
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y < 1 || grid.y > 65535 || grid.z != 1 ||
      threads < 1 || threads > 1024 || threads % 32 != 0) {
    throw std::runtime_error("invalid launch configuration");
  }
  ++stream_operations;
  uint64_t finished;
  Unobserved bookkeeping;
  std::vector<size_t> order(size_t(grid.x) * grid.y);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_order);
  std::deque<Fiber> pool;
  std::deque<Block> blocks;  // Kept to the end, so that no two blocks share an address.
  for (size_t flat : order) {
    block = &blocks.emplace_back(dim3(flat % grid.x, flat / grid.x, 0), kernel, &finished);
    block->run(fibers_for_a_block(pool, threads));
  }
  acquire(&finished);
}

}  // namespace cpu_executor

const char* cudaGetErrorString(cudaError_t) { return "out of memory"; }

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

void executor_seed(unsigned seed) { cpu_executor::random_order.seed(seed); }
int executor_take_stream_operations() { return std::exchange(cpu_executor::stream_operations, 0); }
int executor_take_barriers() { return std::exchange(cpu_executor::barriers_passed, 0); }
