// Loads libraries in the order given, as TensorRT's hosts do. Usage: plugin_host STEP[=PATH] ...
//   runtime=PATH  opens a TensorRT library privately, whose registry the later steps use
//   open=PATH     dlopen                close    dlclose of the last one
//   load=PATH     loadLibrary           unload   deregisterLibrary of the last that succeeded
//   local=PATH    as loadLibrary on a builder's own registry, which needs a GPU, then createPlugin
//   list          prints the file of each added creator, and has it make a plugin
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include "case.hpp"

namespace {

using namespace nvinfer1;

struct NoLogger final : ILoggerFinder {
  ILogger* findLogger() override { return nullptr; }
};

void* open_privately(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(dlerror());
  return handle;
}

template <class Function>
Function* function(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

// Without fields. An op that needs some logs that, which takes its code as well.
void make_plugin(IPluginCreatorInterface* creator) {
  delete static_cast<IPluginCreatorV3One*>(creator)->createPlugin("node", nullptr,
                                                                  TensorRTPhase::kBUILD);
}

void list(IPluginRegistry& registry) {
  int32_t count = 0;
  IPluginCreatorInterface* const* all = registry.getAllCreators(&count);
  std::printf("has");
  for (IPluginCreatorInterface* creator : std::vector(all, all + count)) {
    Dl_info file;
    require(dladdr(*reinterpret_cast<void**>(creator), &file), "a creator's code is gone");
    const std::string path = file.dli_fname;
    if (path.find("libnvinfer") != std::string::npos) continue;  // The runtime's own.
    std::printf(" %s", path.substr(path.rfind('/') + 1).c_str());
    make_plugin(creator);
  }
  std::printf("\n");
}

void load_locally(const std::string& path) {
  static auto* finder = new NoLogger;
  void* library = open_privately(path);
  int32_t count = 0;
  function<void(ILoggerFinder*)>(library, "setLoggerFinder")(finder);
  make_plugin(*function<IPluginCreatorInterface* const*(int32_t&)>(library, "getCreators")(count));
}

class Host {
 public:
  void take(const std::string& step, const std::string& path) {
    if (step == "runtime") {
      registry_ = function<IPluginRegistry*()>(open_privately(path), "getPluginRegistry")();
    } else if (step == "open") {
      opened_ = open_privately(path);
    } else if (step == "close") {
      dlclose(opened_);
    } else if (step == "load") {
      void* handle = registry_->loadLibrary(path.c_str());
      std::puts(handle ? "loaded" : "refused");
      if (handle) loaded_ = handle;
    } else if (step == "unload") {
      registry_->deregisterLibrary(loaded_);
    } else if (step == "local") {
      load_locally(path);
    } else {
      require(step == "list", "unknown step " + step);
      list(*registry_);
    }
  }

 private:
  IPluginRegistry* registry_ = nullptr;
  void *opened_ = nullptr, *loaded_ = nullptr;
};

}  // namespace

int main(int count, char** arguments) {
  return run_main([&] {
    Host host;
    for (const std::string& argument : std::vector<std::string>(arguments + 1, arguments + count)) {
      const size_t equals = argument.find('=');
      host.take(argument.substr(0, equals), argument.substr(equals + 1));
    }
  });
}
