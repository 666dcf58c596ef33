// Calls a plugin through TensorRT's C++ interfaces, as TensorRT does, one step for each function.
// tests/support/plugin_callers.py loads it into the process that holds the Python adapter.
#include <NvInferRuntime.h>

#include <vector>

#include "harness/expressions.hpp"

using namespace nvinfer1;

namespace {

IPluginV3OneBuild& build(IPluginV3* plugin) {
  return *static_cast<IPluginV3OneBuild*>(
      plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& runtime(IPluginV3* plugin) {
  return *static_cast<IPluginV3OneRuntime*>(
      plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

using Dynamic = DynamicPluginTensorDesc;

}  // namespace

// `tensors` are the inputs, then the outputs.
extern "C" {

const char* creator_key(IPluginCreatorV3One* creator, int part) {
  if (part == 0) return creator->getPluginName();
  return part == 1 ? creator->getPluginVersion() : creator->getPluginNamespace();
}

const void* advertised(IPluginCreatorV3One* creator) { return creator->getFieldNames(); }

void* create(IPluginCreatorV3One* creator, const PluginFieldCollection* fields, int phase) {
  return creator->createPlugin("node", fields, TensorRTPhase(phase));
}

const char* plugin_key(IPluginV3* plugin, int part) {
  const auto* core =
      static_cast<IPluginV3OneCore*>(plugin->getCapabilityInterface(PluginCapabilityType::kCORE));
  if (part == 0) return core->getPluginName();
  return part == 1 ? core->getPluginVersion() : core->getPluginNamespace();
}

void* copy(IPluginV3* plugin) { return plugin->clone(); }
void* attach(IPluginV3* plugin) { return runtime(plugin).attachToContext(nullptr); }
void destroy(IPluginV3* plugin) { delete plugin; }
const void* serialised(IPluginV3* plugin) { return runtime(plugin).getFieldsToSerialize(); }
const char* timing_cache_id(IPluginV3* plugin) { return build(plugin).getTimingCacheID(); }
int output_count(IPluginV3* plugin) { return build(plugin).getNbOutputs(); }

int output_types(IPluginV3* plugin, DataType* types, int inputs, int outputs) {
  return build(plugin).getOutputDataTypes(types + inputs, outputs, types, inputs);
}

int output_shapes(IPluginV3* plugin, Dims* shapes, int inputs, int outputs) {
  ExpressionBuilder builder(1);
  std::vector<DimsExprs> sizes(inputs + outputs);
  for (int index = 0; index < inputs; ++index) {
    sizes[index].nbDims = shapes[index].nbDims;
    for (int axis = 0; axis < shapes[index].nbDims; ++axis) {
      sizes[index].d[axis] = builder.constant(shapes[index].d[axis]);
    }
  }
  const int status = build(plugin).getOutputShapes(sizes.data(), inputs, nullptr, 0,
                                                   sizes.data() + inputs, outputs, builder);
  for (int index = inputs; index < inputs + outputs; ++index) {
    shapes[index].nbDims = sizes[index].nbDims;
    for (int axis = 0; axis < sizes[index].nbDims; ++axis) {
      shapes[index].d[axis] = Expression::of(*sizes[index].d[axis]).values[0];
    }
  }
  return status;
}

int supports(IPluginV3* plugin, int position, const Dynamic* tensors, int inputs, int outputs) {
  return build(plugin).supportsFormatCombination(position, tensors, inputs, outputs);
}

int configure(IPluginV3* plugin, const Dynamic* tensors, int inputs, int outputs) {
  return build(plugin).configurePlugin(tensors, inputs, tensors + inputs, outputs) ||
         build(plugin).getNbTactics();
}

size_t workspace_size(IPluginV3* plugin, const Dynamic* tensors, int inputs, int outputs) {
  return build(plugin).getWorkspaceSize(tensors, inputs, tensors + inputs, outputs);
}

int change_shapes(IPluginV3* plugin, const PluginTensorDesc* tensors, int inputs, int outputs) {
  return runtime(plugin).setTactic(0) ||
         runtime(plugin).onShapeChange(tensors, inputs, tensors + inputs, outputs);
}

int enqueue(IPluginV3* plugin, const PluginTensorDesc* tensors, int inputs, void** addresses,
            void* workspace, cudaStream_t stream) {
  return runtime(plugin).enqueue(tensors, tensors + inputs, addresses, addresses + inputs,
                                 workspace, stream);
}
}
