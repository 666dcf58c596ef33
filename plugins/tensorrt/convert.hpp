// TensorRT's types as those of the C interface, and back.
#pragma once

#include <NvInferRuntime.h>

#include <algorithm>

#include "boxforge/boxforge.h"

namespace boxforge::tensorrt {

inline bf_type type_of(nvinfer1::DataType type) {
  if (type == nvinfer1::DataType::kFLOAT) return BF_FLOAT32;
  if (type == nvinfer1::DataType::kHALF) return BF_FLOAT16;
  return type == nvinfer1::DataType::kINT32 ? BF_INT32 : BF_OTHER_TYPE;
}

inline bf_layout layout_of(nvinfer1::TensorFormat format) {
  if (format == nvinfer1::TensorFormat::kLINEAR) return BF_LINEAR;
  return format == nvinfer1::TensorFormat::kHWC8 ? BF_HWC8 : BF_OTHER_LAYOUT;
}

inline bf_tensor tensor_of(const nvinfer1::PluginTensorDesc& desc, const nvinfer1::Dims& dims,
                           const void* data = nullptr) {
  static_assert(nvinfer1::Dims::MAX_DIMS <= BF_MAX_RANK);
  bf_tensor tensor = {
      const_cast<void*>(data), type_of(desc.type), layout_of(desc.format), dims.nbDims, {}};
  std::copy_n(dims.d, std::clamp(dims.nbDims, 0, BF_MAX_RANK), tensor.dims);
  return tensor;
}

inline bf_field field_of(const nvinfer1::PluginField& field) {
  using Type = nvinfer1::PluginFieldType;
  bf_type type = BF_OTHER_TYPE;
  if (field.type == Type::kFLOAT32) type = BF_FLOAT32;
  if (field.type == Type::kINT32) type = BF_INT32;
  if (field.type == Type::kCHAR) type = BF_CHAR;
  return {field.name, field.data, type, field.length};
}

inline nvinfer1::PluginField plugin_field_of(const bf_field& field) {
  using Type = nvinfer1::PluginFieldType;
  const Type number = field.type == BF_INT32 ? Type::kINT32 : Type::kFLOAT32;
  return {field.name, field.data, field.type == BF_CHAR ? Type::kCHAR : number, field.length};
}

}  // namespace boxforge::tensorrt
