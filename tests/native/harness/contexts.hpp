// Runs the calls through execution contexts of one engine: in turn, and then at once.
#pragma once

#include <future>

#include "call.hpp"

struct Context {
  Context(IPluginV3& engine, size_t workspace_size)
      : plugin(own(for_runtime(engine).attachToContext(nullptr), "attachToContext")),
        workspace(workspace_size, 0x5a) {
    require(plugin.get() != &engine, "attachToContext gave no clone");
    require(!for_runtime(*plugin).setTactic(0), "setTactic failed");
  }

  void set_shapes(const Call& call) { require(!call.set_shapes(*plugin), "onShapeChange failed"); }
  void enqueue(Call& call) { require(!call.enqueue(*plugin, workspace), "enqueue failed"); }

  PluginPointer plugin;
  Bytes workspace;
};

// Each context takes the call that its neighbour had, on a workspace that its own has dirtied.
inline void run_at_once(std::deque<Context>& contexts, std::vector<Call>& calls) {
  std::vector<std::future<void>> threads;
  for (size_t index = 0; index < calls.size(); ++index) {
    threads.push_back(std::async(std::launch::async, [&, index] {
      Context& context = contexts[(index + 1) % contexts.size()];
      // Often enough that shapes kept in one place for both would be torn.
      for (int repeat = 0; repeat < 2000; ++repeat) context.set_shapes(calls[index]);
      context.enqueue(calls[index]);
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

inline void run_in_contexts(PluginPointer engine, size_t workspace_size, std::vector<Call>& calls) {
  std::deque<Context> contexts;
  for (size_t index = 0; index < calls.size(); ++index)
    contexts.emplace_back(*engine, workspace_size);
  engine.reset();  // Whatever a context borrowed from it is now AddressSanitizer's to report.

  std::vector<Call> again = calls;
  for (size_t index = 0; index < calls.size(); ++index) contexts[index].set_shapes(calls[index]);
  for (size_t index = 0; index < calls.size(); ++index) contexts[index].enqueue(calls[index]);
  if (calls.size() == 1) return;
  run_at_once(contexts, again);
  for (size_t index = 0; index < calls.size(); ++index) {
    require(again[index].contents == calls[index].contents, "two contexts gave different bytes");
  }
}
