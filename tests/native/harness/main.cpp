// Takes a plugin through its life as TensorRT would, from a real runtime's registry to enqueue,
// and prints the outputs' bytes. Several cases are calls of one engine, whose profile spans their
// shapes. It knows no op. Usage: plugin_harness LEAN_RUNTIME.so PLUGIN.so [MODE] < cases
//   misuse       spoils the fields and tensors
//   stored=SIZE  loads an engine that stored the case's fields and a workspace of SIZE bytes
#include <dlfcn.h>

#include "build_phase.hpp"
#include "contexts.hpp"
#include "misuse.hpp"

namespace {

IPluginCreatorV3One& load_creator(const char* runtime_path, const char* plugin_path,
                                  const char* name) {
  void* runtime = dlopen(runtime_path, RTLD_NOW);
  require(runtime, "cannot open the lean runtime");
  auto* registry = reinterpret_cast<IPluginRegistry* (*)()>(dlsym(runtime, "getPluginRegistry"))();
  require(!registry->getCreator(name, "1", ""), "the creator is there before its library");
  require(registry->loadLibrary(plugin_path), "loadLibrary failed");
  int32_t count = 0;
  IPluginCreatorInterface* const* all = registry->getAllCreators(&count);
  for (int index = 0; index < count; ++index) {
    require(std::strcmp(all[index]->getInterfaceInfo().kind, "PLUGIN CREATOR_V3ONE") == 0,
            "not V3");
    auto& creator = *static_cast<IPluginCreatorV3One*>(all[index]);
    if (std::strcmp(creator.getPluginName(), name) != 0) continue;
    require(registry->getCreator(name, creator.getPluginVersion(), "") == &creator, "a wrong key");
    return creator;
  }
  throw std::runtime_error("the creator is not registered");
}

void live(IPluginCreatorV3One& creator, const Case& first) {
  std::vector<Call> calls = {Call(first)};
  while (input_has_more()) calls.emplace_back(Case());

  const Fields node = node_fields(creator, first);
  PluginPointer plugin = own(create(creator, node, TensorRTPhase::kBUILD), "createPlugin");
  plugin = own(plugin->clone(), "clone");
  check_key(*plugin, creator);
  const size_t workspace_size = build_for(for_build(*plugin), calls);
  check_saved_fields(*plugin, creator, node);
  plugin = serialise_and_recreate(creator, std::move(plugin));
  check_saved_fields(*plugin, creator, node);  // An engine can be saved again.

  run_in_contexts(std::move(plugin), workspace_size, calls);
  for (const Call& call : calls) call.print_outputs();
}

void load_stored(IPluginCreatorV3One& creator, const Case& test, size_t workspace_size) {
  std::vector<Call> calls = {Call(test)};
  PluginPointer plugin =
      own(create(creator, node_fields(creator, test), TensorRTPhase::kRUNTIME), "deserialising");
  // Saving it again does not make its workspace any larger.
  run_in_contexts(serialise_and_recreate(creator, std::move(plugin)), workspace_size, calls);
  calls[0].print_outputs();
}

void misuse(IPluginCreatorV3One& creator, const Case& test, const char* plugin_path) {
  Misuse misuse(creator, test);
  // The runtime's own finder has no logger until a Runtime exists, and that needs a GPU.
  void* set_finder = dlsym(dlopen(plugin_path, RTLD_NOW), "setLoggerFinder");
  reinterpret_cast<void (*)(ILoggerFinder*)>(set_finder)(&misuse);
  misuse.spoil_fields();
  misuse.spoil_tensors();
  std::printf("%d %d\n", misuse.refused, misuse.ran);
}

}  // namespace

int main(int count, char** arguments) {
  return run_main([&] {
    const std::string mode = count == 4 ? arguments[3] : "", stored = "stored=";
    require(count == 3 || mode == "misuse" || mode.rfind(stored, 0) == 0,
            "usage: plugin_harness LEAN_RUNTIME.so PLUGIN.so [misuse | stored=SIZE] < cases");
    const Case first;
    IPluginCreatorV3One& creator = load_creator(arguments[1], arguments[2], first.op_name);
    if (mode.empty()) return live(creator, first);
    if (mode == "misuse") return misuse(creator, first, arguments[2]);
    load_stored(creator, first, std::stoull(mode.substr(stored.size())));
  });
}
