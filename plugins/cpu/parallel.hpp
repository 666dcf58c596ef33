#pragma once

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace boxforge {

// Calls `job(index)` for each index below `count`, on up to one thread for each core.
template <class Job>
void parallel_for(int count, Job job) {
  std::atomic<int> next{0};
  const auto work = [&] {
    for (int index = next++; index < count; index = next++) job(index);
  };
  std::vector<std::thread> helpers;
  const int threads = count > 1 ? std::min(count, int(std::thread::hardware_concurrency())) : 1;
  try {
    while (int(helpers.size()) + 1 < threads) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The threads that did start take over the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace boxforge
