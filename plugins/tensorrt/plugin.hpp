// One IPluginV3 for every op. It translates; boxforge::Op decides.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/op.hpp"
#include "tensorrt/convert.hpp"
#include "tensorrt/logging.hpp"

namespace boxforge::tensorrt {

using namespace nvinfer1;

constexpr char kNamespace[] = "";

inline std::string digest_of(const std::vector<bf_field>& fields) {
  std::string all;
  for (const bf_field& field : fields) {
    all.append(field.name).append(std::to_string(field.length));
    all.append(static_cast<const char*>(field.data),
               field.length * (field.type == BF_CHAR ? 1 : 4));
  }
  return std::to_string(std::hash<std::string>()(all));
}

// For Signature::shape_of.
struct SymbolicSizes {
  using Size = const IDimensionExpr*;

  int rank(int input) const { return inputs[input].nbDims; }
  Size size(int input, int axis) const { return inputs[input].d[axis]; }
  Size constant(int64_t value) const { return made(builder.constant(value)); }
  Size combine(Operation operation, Size left, Size right) const {
    return made(builder.operation(operation_of(operation), *left, *right));
  }
  static Size made(Size size) {
    return size ? size : throw std::runtime_error("a size is invalid");
  }

  const DimsExprs* inputs;
  IExprBuilder& builder;
};

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  explicit Plugin(std::shared_ptr<const Op> op)
      : op_(std::move(op)),
        timing_cache_id_(digest_of(op_->fields())),
        inputs_(op_->signature.inputs.size()),
        outputs_(op_->signature.outputs.size()) {
    for (const bf_field& field : op_->fields()) {
      fields_.push_back(plugin_field_of(field));
    }
    collection_.nbFields = int32_t(fields_.size());
    collection_.fields = fields_.data();
  }

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    Plugin* copy = nullptr;
    logged(getPluginName(), [&] { copy = new Plugin(op_); });
    return copy;
  }

  const char* getPluginName() const noexcept override { return op_->schema.name.c_str(); }
  const char* getPluginVersion() const noexcept override { return op_->schema.version.c_str(); }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  int32_t getNbOutputs() const noexcept override { return int32_t(outputs_.size()); }

  // Without one, TensorRT times each layout again in every build, and may choose anew.
  const char* getTimingCacheID() noexcept override { return timing_cache_id_.c_str(); }

  int32_t getOutputDataTypes(DataType* types, int32_t count, const DataType* input_types,
                             int32_t input_count) const noexcept override {
    return logged(getPluginName(), [&] {
      check_counts(input_count, count);
      for (int index = 0; index < count; ++index) {
        const auto type_at = [&](int input) { return type_of(input_types[input]); };
        types[index] = data_type_of(op_->signature.output_type(index, type_at));
      }
    });
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t,
                          DimsExprs* outputs, int32_t count,
                          IExprBuilder& builder) noexcept override {
    return logged(getPluginName(), [&] {
      check_counts(input_count, count);
      const Signature& signature = op_->signature;
      for (int index = 0; index < input_count; ++index)
        signature.inputs[index].check_rank(inputs[index].nbDims);
      const SymbolicSizes sizes = {inputs, builder};
      for (int index = 0; index < count; ++index) {
        outputs[index].nbDims =
            signature.shape_of(signature.outputs[index], sizes, outputs[index].d);
      }
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors,
                                 int32_t input_count, int32_t count) noexcept override {
    if (logged(getPluginName(), [&] { check_counts(input_count, count); })) return false;
    if (position < 0 || position >= input_count + count) return false;
    const PluginTensorDesc& desc = tensors[position].desc;
    const Slot& slot = position < input_count ? op_->signature.inputs[position]
                                              : op_->signature.outputs[position - input_count];
    // Inputs of one type share a layout, or there would be more combinations than TensorRT tries.
    for (int earlier = 0; earlier < position && position < input_count; ++earlier) {
      const PluginTensorDesc& other = tensors[earlier].desc;
      if (other.type == desc.type && other.format != desc.format) return false;
    }
    const int source = op_->signature.type_source(slot);
    if (source >= 0 && source < position && tensors[source].desc.type != desc.type) return false;
    return slot.accepts(type_of(desc.type), layout_of(desc.format));
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t input_count,
                          const DynamicPluginTensorDesc*, int32_t count) noexcept override {
    return logged(getPluginName(), [&] {
      check_counts(input_count, count);
      for (int index = 0; index < input_count; ++index) {
        inputs_[index] = tensor_of(inputs[index].desc, inputs[index].desc.dims);
      }
      op_->signature.check_declared(inputs_.data(), input_count);
      largest_workspace(inputs, input_count);  // getWorkspaceSize has no way to report a limit.
    });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t input_count,
                          const DynamicPluginTensorDesc*, int32_t count) const noexcept override {
    size_t size = 0;
    logged(getPluginName(), [&] {
      check_counts(input_count, count);
      size = largest_workspace(inputs, input_count);
    });
    return size;
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t input_count,
                        const PluginTensorDesc*, int32_t count) noexcept override {
    return logged(getPluginName(), [&] {
      check_counts(input_count, count);
      for (int index = 0; index < input_count; ++index) {
        inputs_[index] = tensor_of(inputs[index], inputs[index].dims);
      }
      op_->signature.check_declared(inputs_.data(), input_count);
    });
  }

  int32_t enqueue(const PluginTensorDesc* input_descs, const PluginTensorDesc* output_descs,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return logged(getPluginName(), [&] {
      for (size_t index = 0; index < inputs_.size(); ++index) {
        inputs_[index] = tensor_of(input_descs[index], input_descs[index].dims, inputs[index]);
      }
      for (size_t index = 0; index < outputs_.size(); ++index) {
        outputs_[index] = tensor_of(output_descs[index], output_descs[index].dims, outputs[index]);
      }
      op_->run(inputs_.data(), int(inputs_.size()), outputs_.data(), int(outputs_.size()),
               workspace, stream);
    });
  }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }

 private:
  void check_counts(int32_t input_count, int32_t output_count) const {
    if (size_t(input_count) != inputs_.size() || size_t(output_count) != outputs_.size()) {
      throw std::invalid_argument("the node must have " + std::to_string(inputs_.size()) +
                                  " inputs and " + std::to_string(outputs_.size()) + " outputs");
    }
  }

  size_t largest_workspace(const DynamicPluginTensorDesc* inputs, int32_t count) const {
    std::vector<bf_tensor> largest;
    for (int index = 0; index < count; ++index) {
      largest.push_back(tensor_of(inputs[index].desc, inputs[index].max));
    }
    return op_->workspace_size(largest.data(), count);
  }

  std::shared_ptr<const Op> op_;
  std::string timing_cache_id_;
  std::vector<bf_tensor> inputs_, outputs_;  // Kept here so that enqueue allocates nothing.
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_;
};

}  // namespace boxforge::tensorrt
