// A creator for each declared op, and the entry points of IPluginRegistry::loadLibrary.
#include <deque>

#include "tensorrt/plugin.hpp"

namespace boxforge::tensorrt {
namespace {

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(const OpSchema& schema) : schema_(schema) {
    for (const AttributeSchema& attribute : schema.attributes) {
      fields_.push_back(plugin_field_of(
          {attribute.name.c_str(), nullptr, field_type(attribute), attribute.max_length}));
    }
    collection_.nbFields = int32_t(fields_.size());
    collection_.fields = fields_.data();
  }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* given,
                          TensorRTPhase) noexcept override {
    Plugin* plugin = nullptr;
    logged(getPluginName(), [&] {
      std::vector<bf_field> fields;
      for (int index = 0; given && given->fields && index < given->nbFields; ++index) {
        fields.push_back(field_of(given->fields[index]));
      }
      plugin = new Plugin(std::make_shared<const Op>(schema_.name, fields));
    });
    return plugin;
  }

  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return schema_.name.c_str(); }
  const char* getPluginVersion() const noexcept override { return schema_.version.c_str(); }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

 private:
  const OpSchema& schema_;
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_;
};

struct Creators {
  Creators() {
    for (const OpSchema& schema : op_schemas()) {
      if (schema.is_plugin) pointers.push_back(&owned.emplace_back(schema));
    }
  }

  std::deque<Creator> owned;
  std::vector<IPluginCreatorInterface*> pointers;
};

}  // namespace
}  // namespace boxforge::tensorrt

extern "C" BF_API void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  boxforge::tensorrt::logger_finder = finder;
}

extern "C" BF_API nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  // Never destroyed: TensorRT's registry may still use them while the process exits.
  static const auto* creators = new boxforge::tensorrt::Creators;
  count = int32_t(creators->pointers.size());
  return creators->pointers.data();
}
