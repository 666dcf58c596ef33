#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace boxforge {

// The most threads that one call may use.
inline std::atomic<int> thread_limit{1};

// Starting a thread pays only for at least this much work.
constexpr double kNanosecondsPerThread = 200'000;

// Calls `job(index)` for each index below `count`. `nanoseconds` is a rough cost of all the jobs.
template <class Job>
void parallel_for(int64_t count, double nanoseconds, Job job) {
  const double threads =
      std::min({double(count), double(thread_limit), nanoseconds / kNanosecondsPerThread});
  if (threads < 2) {
    for (int64_t index = 0; index < count; ++index) job(index);
    return;
  }
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const int64_t run = std::max<int64_t>(count / int64_t(threads * 16), 1);
  const auto work = [&] {
    try {
      for (int64_t first; (first = next.fetch_add(run)) < count;) {
        for (int64_t index = first; index < std::min(first + run, count); ++index) job(index);
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  std::vector<std::thread> helpers;
  helpers.reserve(size_t(threads));
  try {
    while (int(helpers.size()) + 1 < int(threads)) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The threads that did start take over the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace boxforge
