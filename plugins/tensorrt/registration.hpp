// Serves both ways of loading a plugin library. Triton, DeepStream and LD_PRELOAD only open it, so
// it enters the global registry by itself. IPluginRegistry::loadLibrary opens it too, and then
// fails if the creators are there already, so they are taken out again just before.
#pragma once

#include <algorithm>
#include <mutex>
#include <set>
#include <stdexcept>
#include <utility>
#include <vector>

#include "tensorrt/runtimes.hpp"

namespace boxforge::tensorrt {

class Registration {
 public:
  using Creator = nvinfer1::IPluginCreatorV3One;

  void add(Creator& creator) { creators_.push_back(&creator); }

  void on_open() {
    const std::lock_guard lock(mutex_);
    std::vector<Runtime> runtimes = Runtime::loaded();
    if (runtimes.empty()) runtimes = Runtime::load();  // LD_PRELOAD comes before the host's own.
    if (enter(runtimes)) return;
    const std::string major = std::to_string(NV_TENSORRT_MAJOR);
    throw std::runtime_error(
        "opening the plugin library did not register it: it was built for TensorRT " + major +
        (runtimes.empty() ? ", and libnvinfer.so." + major + " is not on the library path"
                          : ", and this process has " + runtimes[0].name() + "; rebuild it"));
  }

  // loadLibrary calls setLoggerFinder and then getCreators; deregisterLibrary only the second.
  void on_set_logger_finder(const nvinfer1::ILoggerFinder* finder) {
    const std::lock_guard lock(mutex_);
    loader_ = finder;
  }

  void on_get_creators() {
    const std::lock_guard lock(mutex_);
    const void* loader = std::exchange(loader_, nullptr);
    if (!loader) return;
    for (const Runtime& runtime : Runtime::loaded()) {
      nvinfer1::IPluginRegistry* registry = runtime.registry();
      if (!registry || !runtime.may_own(loader)) continue;
      for (Creator* creator : creators_) {
        if (!entered_.erase({registry, creator}) || !holds(*registry, *creator)) continue;
        withdrawn_ |= registry->deregisterCreator(*creator);
      }
    }
  }

  // loadLibrary may have been filling a builder's or a runtime's own registry, which it does not
  // tell. This is the first call that surely comes after it, to give the global one its entries
  // back.
  void on_create_plugin() {
    const std::lock_guard lock(mutex_);
    if (std::exchange(withdrawn_, false)) enter(Runtime::loaded());
  }

 private:
  // Not by getCreator, which logs an error for a name that it lacks.
  static bool holds(const nvinfer1::IPluginRegistry& registry, const Creator& creator) {
    int32_t count = 0;
    nvinfer1::IPluginCreatorInterface* const* all = registry.getAllCreators(&count);
    return all && std::count(all, all + count, &creator) > 0;
  }

  // Whether any runtime suits. A name that another copy of this library has stays with that.
  bool enter(const std::vector<Runtime>& runtimes) {
    bool suits = false;
    for (const Runtime& runtime : runtimes) {
      nvinfer1::IPluginRegistry* registry = runtime.registry();
      if (!registry) continue;
      suits = true;
      for (Creator* creator : creators_) {
        if (holds(*registry, *creator)) continue;
        if (registry->registerCreator(*creator, creator->getPluginNamespace())) {
          entered_.insert({registry, creator});
        }
      }
    }
    return suits;
  }

  std::mutex mutex_;
  std::vector<Creator*> creators_;
  // What loadLibrary registered is TensorRT's to remove, so only these are ever withdrawn.
  std::set<std::pair<const void*, const Creator*>> entered_;
  const void* loader_ = nullptr;
  bool withdrawn_ = false;
};

}  // namespace boxforge::tensorrt
