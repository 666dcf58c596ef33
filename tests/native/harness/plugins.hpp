// Making plugins as TensorRT does: from a node's attributes, and from an engine's saved fields.
#pragma once

#include <NvInferRuntime.h>

#include <cstring>
#include <memory>

#include "case.hpp"

using namespace nvinfer1;
using PluginPointer = std::unique_ptr<IPluginV3>;
using Fields = std::vector<PluginField>;

inline PluginPointer own(IPluginV3* plugin, const std::string& step) {
  require(plugin, step + " gave no plugin");
  return PluginPointer(plugin);
}

inline IPluginV3OneBuild& for_build(IPluginV3& plugin) {
  return *static_cast<IPluginV3OneBuild*>(
      plugin.getCapabilityInterface(PluginCapabilityType::kBUILD));
}

inline IPluginV3OneRuntime& for_runtime(IPluginV3& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(
      plugin.getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

inline Fields fields_of(const PluginFieldCollection* collection) {
  require(collection, "there is no field collection");
  return {collection->fields, collection->fields + collection->nbFields};
}

inline const PluginField* named(const Fields& fields, const char* name) {
  for (const PluginField& field : fields) {
    if (std::strcmp(field.name, name) == 0) return &field;
  }
  return nullptr;
}

inline Bytes bytes_of(const PluginField& field) {
  const char* data = static_cast<const char*>(field.data);
  return {data, data + field.length * (field.type == PluginFieldType::kCHAR ? 1 : 4)};
}

// Like the ONNX parser: only the fields that the creator lists, typed as the node has them.
inline Fields node_fields(IPluginCreatorV3One& creator, const Case& test) {
  const PluginFieldType types[] = {PluginFieldType::kFLOAT32, PluginFieldType::kFLOAT16,
                                   PluginFieldType::kINT32, PluginFieldType::kCHAR};
  const Fields listed = fields_of(creator.getFieldNames());
  Fields fields;
  for (const bf_field& field : test.fields) {
    if (!named(listed, field.name)) continue;
    fields.emplace_back(field.name, field.data, types[field.type], field.length);
  }
  return fields;
}

inline IPluginV3* create(IPluginCreatorV3One& creator, const Fields& fields, TensorRTPhase phase) {
  const PluginFieldCollection collection = {int32_t(fields.size()), fields.data()};
  return creator.createPlugin("node", &collection, phase);
}

inline void check_key(IPluginV3& plugin, const IPluginCreatorV3One& creator) {
  const auto& core =
      *static_cast<IPluginV3OneCore*>(plugin.getCapabilityInterface(PluginCapabilityType::kCORE));
  require(std::strcmp(core.getPluginName(), creator.getPluginName()) == 0 &&
              std::strcmp(core.getPluginVersion(), creator.getPluginVersion()) == 0 &&
              std::strcmp(core.getPluginNamespace(), creator.getPluginNamespace()) == 0,
          "the plugin and its creator have different keys");
}

// Defaults too, since a later library might have others. A result need not show a lost field.
inline void check_saved_fields(IPluginV3& plugin, IPluginCreatorV3One& creator,
                               const Fields& node) {
  const Fields saved = fields_of(for_runtime(plugin).getFieldsToSerialize());
  require(named(saved, "boxforge.workspace"), "the field boxforge.workspace is not serialised");
  for (const PluginField& listed : fields_of(creator.getFieldNames())) {
    const PluginField *kept = named(saved, listed.name), *given = named(node, listed.name);
    require(kept, std::string("the field ") + listed.name + " is not serialised");
    require(!given || (kept->type == given->type && bytes_of(*kept) == bytes_of(*given)),
            std::string("the field ") + listed.name + " is serialised with another value");
  }
}

// Copies the fields, unaligned, and destroys the plugin first, as saving and loading an engine
// does.
inline PluginPointer serialise_and_recreate(IPluginCreatorV3One& creator, PluginPointer plugin) {
  Fields fields = fields_of(for_runtime(*plugin).getFieldsToSerialize());
  std::deque<std::string> names;
  std::deque<Bytes> copies;
  for (PluginField& field : fields) {
    Bytes& copy = copies.emplace_back(bytes_of(field));
    copy.insert(copy.begin(), 0);
    field.name = names.emplace_back(field.name).c_str();
    field.data = copy.data() + 1;
  }
  plugin.reset();
  return own(create(creator, fields, TensorRTPhase::kRUNTIME), "deserialising");
}
