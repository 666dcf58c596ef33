// Takes a plugin through its life as TensorRT would, from a real runtime's registry to enqueue,
// and prints the outputs' bytes. Usage: plugin_harness LEAN_RUNTIME.so PLUGIN.so < case
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "case.hpp"
#include "expressions.hpp"

namespace {

using namespace nvinfer1;
using PluginPointer = std::unique_ptr<IPluginV3>;

PluginPointer own(IPluginV3* plugin, const std::string& step) {
  require(plugin, step + " gave no plugin");
  return PluginPointer(plugin);
}

IPluginV3OneBuild& for_build(IPluginV3& plugin) {
  return *static_cast<IPluginV3OneBuild*>(
      plugin.getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& for_runtime(IPluginV3& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(
      plugin.getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

IPluginCreatorV3One& load_creator(const char* runtime_path, const char* plugin_path,
                                  const char* name) {
  void* runtime = dlopen(runtime_path, RTLD_NOW);
  require(runtime, "cannot open the lean runtime");
  auto* registry = reinterpret_cast<IPluginRegistry* (*)()>(dlsym(runtime, "getPluginRegistry"))();
  require(!registry->getCreator(name, "1", ""), "the creator is there before its library");
  require(registry->loadLibrary(plugin_path), "loadLibrary failed");
  IPluginCreatorInterface* creator = registry->getCreator(name, "1", "");
  require(creator, "the creator is not registered");
  require(std::strcmp(creator->getInterfaceInfo().kind, "PLUGIN CREATOR_V3ONE") == 0, "not V3");
  return *static_cast<IPluginCreatorV3One*>(creator);
}

// Like the ONNX parser: only the fields that the creator lists, typed as the node has them.
PluginPointer create_from_node(IPluginCreatorV3One& creator, const Case& test) {
  const PluginFieldType types[] = {PluginFieldType::kFLOAT32, PluginFieldType::kFLOAT16,
                                   PluginFieldType::kINT32, PluginFieldType::kCHAR};
  const PluginFieldCollection& listed = *creator.getFieldNames();
  std::vector<PluginField> fields;
  for (int index = 0; index < listed.nbFields; ++index) {
    for (const bf_field& field : test.fields) {
      if (std::strcmp(field.name, listed.fields[index].name) != 0) continue;
      fields.emplace_back(field.name, field.data, types[field.type], field.length);
    }
  }
  const PluginFieldCollection collection = {int32_t(fields.size()), fields.data()};
  return own(creator.createPlugin("node", &collection, TensorRTPhase::kBUILD), "createPlugin");
}

// Copies the fields and destroys the plugin first, as saving and loading an engine does.
PluginPointer serialise_and_recreate(IPluginCreatorV3One& creator, PluginPointer plugin) {
  const PluginFieldCollection& saved = *for_runtime(*plugin).getFieldsToSerialize();
  std::deque<std::string> copies;
  std::vector<PluginField> fields(saved.fields, saved.fields + saved.nbFields);
  for (PluginField& field : fields) {
    const size_t size = field.length * (field.type == PluginFieldType::kCHAR ? 1 : 4);
    field.name = copies.emplace_back(field.name).c_str();
    field.data = copies.emplace_back(static_cast<const char*>(field.data), size).data();
  }
  plugin.reset();
  const PluginFieldCollection collection = {int32_t(fields.size()), fields.data()};
  return own(creator.createPlugin("node", &collection, TensorRTPhase::kRUNTIME), "deserialising");
}

PluginTensorDesc describe(const bf_tensor& tensor) {
  const DataType types[] = {DataType::kFLOAT, DataType::kHALF, DataType::kINT32};
  PluginTensorDesc desc{};
  desc.type = types[tensor.type];
  desc.format = tensor.layout == BF_HWC8 ? TensorFormat::kHWC8 : TensorFormat::kLINEAR;
  desc.dims.nbDims = tensor.rank;
  std::copy_n(tensor.dims, tensor.rank, desc.dims.d);
  return desc;
}

// The inputs, then the outputs, under a profile whose batch is dynamic and may be larger.
std::vector<DynamicPluginTensorDesc> profile_of(const std::vector<PluginTensorDesc>& descs) {
  std::vector<DynamicPluginTensorDesc> profile;
  for (const PluginTensorDesc& desc : descs) {
    DynamicPluginTensorDesc& one =
        profile.emplace_back(DynamicPluginTensorDesc{desc, desc.dims, desc.dims, desc.dims});
    if (desc.dims.nbDims == 1) continue;  // A threshold.
    one.desc.dims.d[0] = -1;
    one.max.d[0] += 1;
  }
  return profile;
}

void check_types_and_shapes(IPluginV3OneBuild& build, const DynamicPluginTensorDesc* profile,
                            int inputs, int outputs) {
  require(build.getNbOutputs() == outputs, "getNbOutputs is wrong");
  ExpressionBuilder builder;
  std::vector<DataType> types(inputs + outputs);
  std::vector<DimsExprs> shapes(inputs + outputs);
  for (int index = 0; index < inputs; ++index) {
    const PluginTensorDesc& desc = profile[index].desc;
    types[index] = desc.type;
    shapes[index].nbDims = desc.dims.nbDims;
    for (int axis = 0; axis < desc.dims.nbDims; ++axis) {
      shapes[index].d[axis] = builder.constant(desc.dims.d[axis]);
    }
  }
  require(!build.getOutputDataTypes(&types[inputs], outputs, types.data(), inputs),
          "getOutputDataTypes failed");
  require(
      !build.getOutputShapes(shapes.data(), inputs, nullptr, 0, &shapes[inputs], outputs, builder),
      "getOutputShapes failed");
  for (int index = inputs; index < inputs + outputs; ++index) {
    const PluginTensorDesc& want = profile[index].desc;
    require(types[index] == want.type, "an output has the wrong type");
    require(shapes[index].nbDims == want.dims.nbDims, "an output has the wrong rank");
    require(shapes[index].d[0] == shapes[0].d[0], "an output's batch is not the input's");
    for (int axis = 1; axis < want.dims.nbDims; ++axis) {
      require(shapes[index].d[axis]->getConstantValue() == want.dims.d[axis], "wrong output size");
    }
  }
}

void check_formats(IPluginV3OneBuild& build, const DynamicPluginTensorDesc* profile, int inputs,
                   int outputs) {
  for (int position = 0; position < inputs + outputs; ++position) {
    // Later positions are not set yet, so reading one is out of bounds here.
    std::vector<DynamicPluginTensorDesc> known(profile, profile + position + 1);
    const auto supported = [&] {
      return build.supportsFormatCombination(position, known.data(), inputs, outputs);
    };
    require(supported(), "the case's own format is refused");
    known[position].desc.format = TensorFormat::kCHW32;
    require(!supported(), "an unreadable layout is accepted");
    known[position].desc.format = TensorFormat::kLINEAR;
    known[position].desc.type = position < inputs ? DataType::kINT8 : DataType::kHALF;
    require(!supported(), "a wrong type is accepted");
  }
}

void run(const char* runtime_path, const char* plugin_path) {
  Case test;
  const int inputs = int(test.inputs.size()), outputs = int(test.outputs.size());
  std::vector<PluginTensorDesc> descs;
  std::vector<void*> pointers;
  for (const auto* tensors : {&test.inputs, &test.outputs}) {
    for (const bf_tensor& tensor : *tensors) {
      descs.push_back(describe(tensor));
      pointers.push_back(tensor.data);
    }
  }
  const std::vector<DynamicPluginTensorDesc> profile = profile_of(descs);

  IPluginCreatorV3One& creator = load_creator(runtime_path, plugin_path, test.op_name);
  PluginPointer plugin = own(create_from_node(creator, test)->clone(), "clone");
  const auto& core =
      *static_cast<IPluginV3OneCore*>(plugin->getCapabilityInterface(PluginCapabilityType::kCORE));
  require(std::strcmp(core.getPluginName(), creator.getPluginName()) == 0 &&
              std::strcmp(core.getPluginVersion(), creator.getPluginVersion()) == 0 &&
              std::strcmp(core.getPluginNamespace(), creator.getPluginNamespace()) == 0,
          "the plugin and its creator have different keys");
  IPluginV3OneBuild& build = for_build(*plugin);
  check_types_and_shapes(build, profile.data(), inputs, outputs);
  check_formats(build, profile.data(), inputs, outputs);
  require(!build.configurePlugin(profile.data(), inputs, &profile[inputs], outputs),
          "configurePlugin failed");
  Bytes workspace(build.getWorkspaceSize(profile.data(), inputs, &profile[inputs], outputs), 0x5a);

  plugin = serialise_and_recreate(creator, std::move(plugin));
  plugin = own(for_runtime(*plugin).attachToContext(nullptr), "attachToContext");
  IPluginV3OneRuntime& runtime = for_runtime(*plugin);
  require(!runtime.setTactic(0), "setTactic failed");
  require(!runtime.onShapeChange(descs.data(), inputs, &descs[inputs], outputs),
          "onShapeChange failed");
  require(!runtime.enqueue(descs.data(), &descs[inputs], pointers.data(), &pointers[inputs],
                           workspace.data(), nullptr),
          "enqueue failed");
  for (const Bytes& bytes : test.output_bytes) print(bytes);
}

}  // namespace

int main(int count, char** arguments) {
  return run_main([&] {
    require(count == 3, "usage: plugin_harness LEAN_RUNTIME.so PLUGIN.so < case");
    run(arguments[1], arguments[2]);
  });
}
