// TensorRT's libraries in this process. The plugin links none of them: it serves the full and the
// lean runtime alike, and a host may have opened either privately. They are found by name, since
// TensorRT-RTX exports the same symbols and aborts on a plugin.
#pragma once

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <memory>
#include <string>
#include <vector>

namespace boxforge::tensorrt {

class Runtime {
 public:
  // Those already in the process, of any major version.
  static std::vector<Runtime> loaded() {
    constexpr int kOldest = 8, kNewest = NV_TENSORRT_MAJOR + 8;
    return open(kOldest, kNewest, RTLD_NOLOAD);
  }

  // Those on the library path that match our headers. They stay, for the host to find later.
  static std::vector<Runtime> load() {
    return open(NV_TENSORRT_MAJOR, NV_TENSORRT_MAJOR, RTLD_NODELETE);
  }

  // Null for another major version than our headers', whose registry has other virtual methods.
  nvinfer1::IPluginRegistry* registry() const {
    const auto version = function<decltype(getInferLibVersion)>("getInferLibVersion");
    const auto get = function<decltype(getPluginRegistry)>("getPluginRegistry");
    return version && get && version() / 10000 == NV_TENSORRT_MAJOR ? get() : nullptr;
  }

  // False only where `object` is known to lie in another file.
  bool may_own(const void* object) const {
    Dl_info theirs, ours;
    if (!dladdr(object, &theirs)) return true;
    return dladdr(dlsym(handle_.get(), "getPluginRegistry"), &ours) &&
           ours.dli_fbase == theirs.dli_fbase;
  }

  const std::string& name() const { return name_; }

 private:
  Runtime(std::string name, void* handle) : name_(std::move(name)), handle_(handle, dlclose) {}

  static std::vector<Runtime> open(int oldest, int newest, int flags) {
    std::vector<Runtime> found;
    for (int major = oldest; major <= newest; ++major) {
      for (const char* stem : {"libnvinfer.so.", "libnvinfer_lean.so."}) {
        const std::string name = stem + std::to_string(major);
        if (void* handle = dlopen(name.c_str(), RTLD_LAZY | flags)) found.push_back({name, handle});
      }
    }
    dlerror();  // Or the host would take our misses for its own.
    return found;
  }

  template <class Function>
  Function* function(const char* symbol) const {
    return reinterpret_cast<Function*>(dlsym(handle_.get(), symbol));
  }

  std::string name_;
  std::unique_ptr<void, int (*)(void*)> handle_;
};

}  // namespace boxforge::tensorrt
