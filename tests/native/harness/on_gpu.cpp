// Takes the real plugin from its creator to `enqueue` on a GPU, under graph capture, and prints the
// outputs' bytes. It needs TensorRT's headers and none of its libraries.
// Usage: plugin_on_gpu PLUGIN.so < case
#include <dlfcn.h>

#include "build_phase.hpp"
#include "device_memory.hpp"

namespace {

constexpr size_t kGuardBytes = 1 << 16;
constexpr char kPoison = 0x5a;

IPluginCreatorV3One& find_creator(const char* path, const char* name) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  using List = IPluginCreatorInterface* const*(int32_t&);
  int32_t count = 0;
  auto all = reinterpret_cast<List*>(dlsym(library, "getCreators"))(count);
  for (int index = 0; index < count; ++index) {
    auto& creator = *static_cast<IPluginCreatorV3One*>(all[index]);
    if (std::strcmp(creator.getPluginName(), name) == 0) return creator;
  }
  throw std::runtime_error("the library has no such creator");
}

// The strictest mode: an allocation, copy or synchronisation would end the capture with an error.
template <class Enqueue>
cudaGraphExec_t capture(cudaStream_t stream, Enqueue enqueue) {
  cudaGraph_t graph;
  cudaGraphExec_t runnable;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  enqueue();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&runnable, graph, 0));
  return runnable;
}

void run(const char* path) {
  const Case test;
  Call call(test);
  IPluginCreatorV3One& creator = find_creator(path, test.op_name);
  PluginPointer plugin =
      own(create(creator, node_fields(creator, test), TensorRTPhase::kBUILD), "createPlugin");
  const size_t workspace_size = build_for(for_build(*plugin), {call});
  plugin = serialise_and_recreate(creator, std::move(plugin));
  plugin = own(for_runtime(*plugin).attachToContext(nullptr), "attachToContext");
  require(!call.set_shapes(*plugin), "onShapeChange failed");

  // The graph is captured on zeros, so it cannot have kept anything of the data.
  std::vector<DeviceMemory> tensors;
  std::vector<void*> pointers;
  for (const Bytes& bytes : call.contents) {
    pointers.push_back(tensors.emplace_back(upload(Bytes(bytes.size()))).get());
  }
  const DeviceMemory workspace = upload(Bytes(workspace_size + kGuardBytes, kPoison));
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  const auto enqueue = [&] {
    require(
        !for_runtime(*plugin).enqueue(call.descs.data(), &call.descs[call.inputs], pointers.data(),
                                      &pointers[call.inputs], workspace.get(), stream),
        "enqueue failed");
  };
  const cudaGraphExec_t graph = capture(stream, enqueue);
  check(cudaGraphLaunch(graph, stream));

  const auto outputs_of = [&](auto launch) {
    for (size_t index = 0; index < pointers.size(); ++index) {
      const Bytes& bytes = call.contents[index];
      check(cudaMemcpyAsync(pointers[index], bytes.data(), bytes.size(), cudaMemcpyHostToDevice,
                            stream));
    }
    launch();
    std::vector<Bytes> outputs;
    for (size_t index = call.inputs; index < pointers.size(); ++index) {
      outputs.push_back(download(pointers[index], call.contents[index].size()));
    }
    return outputs;
  };
  const std::vector<Bytes> outputs = outputs_of(enqueue);
  for (int replay = 0; replay < 50; ++replay) {
    require(outputs_of([&] { check(cudaGraphLaunch(graph, stream)); }) == outputs,
            "a replay gave other bytes");
  }
  const Bytes guard = download(static_cast<char*>(workspace.get()) + workspace_size, kGuardBytes);
  require(guard == Bytes(kGuardBytes, kPoison), "the plugin wrote past its workspace");
  std::for_each(outputs.begin(), outputs.end(), print);
}

}  // namespace

int main(int count, char** arguments) {
  return run_main([&] {
    require(count == 2, "usage: plugin_on_gpu PLUGIN.so < case");
    run(arguments[1]);
  });
}
