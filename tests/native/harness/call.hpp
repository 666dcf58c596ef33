// The tensors of one enqueue, and the profile that spans several.
#pragma once

#include <algorithm>

#include "plugins.hpp"

using Profile = std::vector<DynamicPluginTensorDesc>;

// Each list has the inputs, then the outputs.
struct Call {
  explicit Call(const Case& test)
      : inputs(int(test.inputs.size())), outputs(int(test.outputs.size())) {
    for (int index = 0; index < inputs; ++index) add(test.inputs[index], test.input_bytes[index]);
    for (int index = 0; index < outputs; ++index)
      add(test.outputs[index], test.output_bytes[index]);
  }

  int32_t set_shapes(IPluginV3& context) const {
    return for_runtime(context).onShapeChange(descs.data(), inputs, &descs[inputs], outputs);
  }

  int32_t enqueue(IPluginV3& context, Bytes& workspace) {
    std::vector<void*> pointers;
    for (Bytes& bytes : contents) pointers.push_back(bytes.empty() ? nullptr : bytes.data());
    return for_runtime(context).enqueue(descs.data(), &descs[inputs], pointers.data(),
                                        &pointers[inputs], workspace.data(), nullptr);
  }

  void print_outputs() const { std::for_each(contents.begin() + inputs, contents.end(), print); }

  int inputs, outputs;
  std::vector<PluginTensorDesc> descs;
  std::vector<Bytes> contents;

 private:
  void add(const bf_tensor& tensor, const Bytes& bytes) {
    const DataType types[] = {DataType::kFLOAT, DataType::kHALF, DataType::kINT32};
    PluginTensorDesc& desc = descs.emplace_back();
    desc.type = tensor.type == BF_INT8 ? DataType::kINT8 : types[tensor.type];
    desc.format = tensor.layout == BF_HWC8 ? TensorFormat::kHWC8 : TensorFormat::kLINEAR;
    desc.dims.nbDims = tensor.rank;
    std::copy_n(tensor.dims, tensor.rank, desc.dims.d);
    contents.push_back(bytes);
  }
};

// A size that differs between the calls is dynamic.
inline Profile profile_of(const std::vector<Call>& calls) {
  Profile profile;
  for (size_t index = 0; index < calls[0].descs.size(); ++index) {
    const PluginTensorDesc& first = calls[0].descs[index];
    DynamicPluginTensorDesc one = {first, first.dims, first.dims, first.dims};
    for (const Call& call : calls) {
      for (int axis = 0; axis < std::min(first.dims.nbDims, Dims::MAX_DIMS); ++axis) {
        const int64_t size = call.descs.at(index).dims.d[axis];
        one.min.d[axis] = std::min(one.min.d[axis], size);
        one.max.d[axis] = std::max(one.max.d[axis], size);
        if (size != first.dims.d[axis]) one.desc.dims.d[axis] = -1;
      }
    }
    profile.push_back(one);
  }
  return profile;
}
