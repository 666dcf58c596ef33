// Runs one launch, a block at a time. A worker runs thread after thread until one has to wait, and
// only then is another needed. Workers post requests, and the scheduler serves them.
#pragma once

#include <exception>
#include <list>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "executor.hpp"
#include "fiber.hpp"
#include "randomness.hpp"
#include "shared_variables.hpp"

namespace cpu_executor {
namespace {

enum class Request { kNone, kYield, kBarrier, kWarpBarrier, kVote, kShuffle, kExit };

constexpr unsigned kShuffledBlocks = 256;

struct Place {
  uint3 index;
  unsigned flat;
};

struct Worker {
  explicit Worker(void (*entry)()) : fiber(entry) {}

  Fiber fiber;
  Place place{};
  Request request = Request::kNone;
  int line = 0, source_lane = 0;
  unsigned mask = 0, barriers = 0, warp_barriers = 0;
  uint64_t value = 0, result = 0;
};

// What ThreadSanitizer must see at a new address in each block.
struct BlockMemory {
  std::vector<char> shared;
  // Two of each, since a thread may reach the next barrier before another has left this one.
  uint64_t barrier_tokens[2], warp_tokens[32][2];
};

[[noreturn]] void fail(const char* problem, const Worker& worker) {
  throw std::runtime_error(problem + (" (thread " + std::to_string(worker.place.flat)) + ", line " +
                           std::to_string(worker.line) + ")");
}

class Scheduler {
 public:
  Scheduler(const std::function<void()>& kernel, Random& random) : random(random), kernel_(kernel) {
    put_in_order();
    release(&started_);
    active = this;
  }
  ~Scheduler() {
    acquire(&finished_);
    if (!kDetectsRaces || busy_workers_ || error_) return;
    for (Worker& worker : workers_) worker.fiber.keep_for_a_later_launch();
  }

  void run_block();

  Worker& wait_for(Request request, int line = 0) {
    Worker& worker = *current;
    worker.request = request;
    worker.line = line;
    worker.fiber.suspend();
    return worker;
  }

  static inline thread_local Scheduler* active = nullptr;
  Random& random;
  Worker* current = nullptr;
  BlockMemory* memory = nullptr;
  unsigned barriers_passed = 0;

 private:
  static void work();
  void put_in_order();
  void start_block();
  Worker& idle_worker();
  void serve(Worker& worker);
  void try_barrier();
  void try_warp_step(const Worker& worker);

  void wake(Worker& worker) {
    worker.request = Request::kNone;
    runnable_.push_back(&worker);
  }

  const std::function<void()>& kernel_;
  const std::vector<SharedVariable>& shared_variables_ = shared_variables();
  std::vector<Place> order_;
  std::list<BlockMemory> memories_;
  std::list<Worker> workers_;
  std::vector<Worker*> idle_, runnable_, at_barrier_;
  std::exception_ptr error_;
  unsigned threads_ = 0, next_ = 0, unstarted_ = 0, busy_workers_ = 0;
  unsigned members_ = 0;  // The threads that came to this block's first barrier.
  uint64_t blocks_without_a_wait_ = 0;
  // For each warp, the lanes that have not returned, and those that wait at a warp step.
  unsigned live_[32], waiting_[32] = {};
  Worker* lanes_[32][32];
  uint64_t started_, finished_;
};

void Scheduler::work() {
  Scheduler& self = *active;
  Worker& worker = *self.current;
  uint3* volatile const index = &threadIdx;  // Or its address is looked up for each thread.
  worker.fiber.arrive();
  acquire(&self.started_);
  for (;;) {
    try {
      do {
        --self.unstarted_;
        self.next_ = (self.next_ ? self.next_ : self.threads_) - 1;
        const Place& place = self.order_[self.next_];
        worker.place = place;
        *index = place.index;
        self.kernel_();
        self.live_[place.flat / 32] &= ~(1u << place.flat % 32);
      } while (!kDetectsRaces && self.unstarted_ && self.busy_workers_ == 1);
    } catch (...) {
      self.error_ = std::current_exception();
    }
    release(&self.finished_);
    self.wait_for(Request::kExit);
  }
}

void Scheduler::put_in_order() {
  order_.resize(blockDim.x * blockDim.y * blockDim.z);
  threads_ = 0;
  for (unsigned z = 0; z < blockDim.z; ++z) {
    for (unsigned y = 0; y < blockDim.y; ++y) {
      for (unsigned x = 0; x < blockDim.x; ++x, ++threads_)
        order_[threads_] = {{x, y, z}, threads_};
    }
  }
}

void Scheduler::start_block() {
  // Where no thread waits, a shuffle costs more than the block and defeats the cache. So after a
  // while such blocks only start at a random thread.
  if (++blocks_without_a_wait_ == kShuffledBlocks + 1) put_in_order();
  if (blocks_without_a_wait_ <= kShuffledBlocks) {
    for (unsigned left = threads_; left > 1; --left) {
      std::swap(order_[left - 1], order_[random.below(left)]);
    }
  }
  next_ = random.below(threads_);
  unstarted_ = threads_;
  members_ = 0;
  std::fill_n(live_, threads_ / 32, ~0u);
  if (threads_ % 32) live_[threads_ / 32] = (1u << threads_ % 32) - 1;
  if (kDetectsRaces || !memory) memory = &memories_.emplace_back();
  memory->shared.clear();
  for (const SharedVariable& one : shared_variables_) random.poison(one.address(), one.size);
}

void Scheduler::run_block() {
  start_block();
  while (const size_t choices = runnable_.size() + unstarted_) {
    if (const size_t choice = random.below(choices); choice < runnable_.size()) {
      current = std::exchange(runnable_[choice], runnable_.back());
      runnable_.pop_back();
      threadIdx = current->place.index;
    } else {
      current = &idle_worker();
      ++busy_workers_;
    }
    current->fiber.resume();
    serve(*current);
  }
  if (busy_workers_ == 0) return;
  for (const Worker& worker : workers_) {
    if (worker.request != Request::kExit) fail("deadlock: not every thread came here", worker);
  }
}

// To be told apart by ThreadSanitizer, each thread needs a new fiber. It can hold only some
// thousands, so the oldest make room.
Worker& Scheduler::idle_worker() {
  if (idle_.empty()) {
    if (workers_.size() == 4096) workers_.pop_front();
    return workers_.emplace_back(work);
  }
  Worker& worker = *idle_.back();
  idle_.pop_back();
  return worker;
}

void Scheduler::serve(Worker& worker) {
  const unsigned warp = worker.place.flat / 32, lane = worker.place.flat % 32;
  if (kDetectsRaces || worker.request != Request::kExit) blocks_without_a_wait_ = 0;
  switch (worker.request) {
    case Request::kYield:
      return wake(worker);
    case Request::kBarrier:
      at_barrier_.push_back(&worker);
      return try_barrier();
    case Request::kExit:  // Others may have been waiting only for this thread.
      if (error_) std::rethrow_exception(error_);
      --busy_workers_;
      if (!kDetectsRaces) idle_.push_back(&worker);
      for (unsigned left = waiting_[warp]; left; left &= (left - 1) & waiting_[warp]) {
        try_warp_step(*lanes_[warp][__builtin_ctz(left)]);
      }
      return try_barrier();
    default:
      if (!(worker.mask >> lane & 1)) fail("a lane is missing from its own mask", worker);
      waiting_[warp] |= 1u << lane;
      lanes_[warp][lane] = &worker;
      return try_warp_step(worker);
  }
}

void Scheduler::try_barrier() {
  if (unstarted_ || at_barrier_.empty() || at_barrier_.size() < busy_workers_) return;
  // A return before the first barrier is a bounds check. A later one is taken for a barrier missed.
  if (members_ > busy_workers_) fail("deadlock: not every thread came here", *at_barrier_[0]);
  members_ = busy_workers_;
  ++barriers_passed;
  uint64_t votes = 0;
  for (const Worker* one : at_barrier_) {
    if (one->line != at_barrier_[0]->line)
      fail("deadlock: threads wait at different barriers", *one);
    votes += one->value;
  }
  for (Worker* one : at_barrier_) {
    one->result = votes;
    wake(*one);
  }
  at_barrier_.clear();
}

void Scheduler::try_warp_step(const Worker& worker) {
  const unsigned warp = worker.place.flat / 32, mask = worker.mask, present = mask & live_[warp];
  if (present & ~waiting_[warp]) return;
  Worker* const* const lanes = lanes_[warp];
  uint64_t votes = 0;
  for (unsigned left = present; left; left &= left - 1) {
    const Worker& one = *lanes[__builtin_ctz(left)];
    if (one.mask != mask) return;
    if (one.line != worker.line || one.request != worker.request) {
      fail("lanes wait at different warp steps", worker);
    }
    if (one.value) votes |= left & -left;
  }
  waiting_[warp] &= ~present;
  for (unsigned left = present; left; left &= left - 1) {
    Worker& one = *lanes[__builtin_ctz(left)];
    one.result = votes;
    if (one.request == Request::kShuffle) {
      if (!(mask >> one.source_lane & 1)) fail("a shuffle reads outside its mask", one);
      one.result = present >> one.source_lane & 1 ? lanes[one.source_lane]->value : random.poison();
    }
    wake(one);
  }
}

}  // namespace
}  // namespace cpu_executor
