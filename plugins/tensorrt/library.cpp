// A creator for each declared op, and the library's entry points.
#include <deque>

#include "tensorrt/plugin.hpp"
#include "tensorrt/registration.hpp"

namespace boxforge::tensorrt {
namespace {

constexpr char kLibraryName[] = "boxforge";

class Creator final : public IPluginCreatorV3One {
 public:
  Creator(const OpSchema& schema, Registration& registration)
      : schema_(schema), registration_(registration) {
    for (const AttributeSchema& attribute : schema.attributes) {
      fields_.push_back(plugin_field_of(
          {attribute.name.c_str(), nullptr, field_type(attribute), attribute.max_length}));
    }
    collection_.nbFields = int32_t(fields_.size());
    collection_.fields = fields_.data();
  }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* given,
                          TensorRTPhase phase) noexcept override {
    Plugin* plugin = nullptr;
    logged(getPluginName(), [&] {
      registration_.on_create_plugin();
      if (given && (given->nbFields < 0 || (given->nbFields > 0 && !given->fields))) {
        throw std::invalid_argument("the field collection does not hold the fields that it counts");
      }
      std::vector<bf_field> fields;
      for (int index = 0; given && index < given->nbFields; ++index) {
        fields.push_back(field_of(given->fields[index]));
      }
      // The first such field counts, so this one speaks only for an engine that stored none.
      if (phase != TensorRTPhase::kBUILD) {
        fields.push_back({kWorkspaceField, &kFirstWorkspaceRevision, BF_INT32, 1});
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
  Registration& registration_;
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_;
};

struct Creators {
  Creators() {
    for (const OpSchema& schema : op_schemas()) {
      if (!schema.is_plugin) continue;
      pointers.push_back(&owned.emplace_back(schema, registration));
      registration.add(owned.back());
    }
  }

  Registration registration;
  std::deque<Creator> owned;
  std::vector<IPluginCreatorInterface*> pointers;
};

// Never destroyed: TensorRT's registry may still use them while the process exits.
Creators& creators() {
  static auto* all = new Creators;
  return *all;
}

[[maybe_unused]] const int32_t opened =
    logged(kLibraryName, [] { creators().registration.on_open(); });

}  // namespace
}  // namespace boxforge::tensorrt

extern "C" BF_API void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  using namespace boxforge::tensorrt;
  logger_finder = finder;
  logged(kLibraryName, [&] { creators().registration.on_set_logger_finder(finder); });
}

extern "C" BF_API nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  using namespace boxforge::tensorrt;
  logged(kLibraryName, [] { creators().registration.on_get_creators(); });
  count = int32_t(creators().pointers.size());
  return creators().pointers.data();
}
