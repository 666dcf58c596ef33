// TensorRT's types as those of the C interface, and back.
#pragma once

#include <NvInferRuntime.h>

#include <algorithm>

#include "boxforge/boxforge.h"
#include "core/schema.hpp"

namespace boxforge::tensorrt {

inline bf_type type_of(nvinfer1::DataType type) {
  if (type == nvinfer1::DataType::kFLOAT) return BF_FLOAT32;
  if (type == nvinfer1::DataType::kHALF) return BF_FLOAT16;
  if (type == nvinfer1::DataType::kINT8) return BF_INT8;
  return type == nvinfer1::DataType::kINT32 ? BF_INT32 : BF_OTHER_TYPE;
}

inline nvinfer1::DataType data_type_of(bf_type type) {
  if (type == BF_FLOAT16) return nvinfer1::DataType::kHALF;
  if (type == BF_INT8) return nvinfer1::DataType::kINT8;
  return type == BF_INT32 ? nvinfer1::DataType::kINT32 : nvinfer1::DataType::kFLOAT;
}

inline nvinfer1::DimensionOperation operation_of(Operation operation) {
  using Theirs = nvinfer1::DimensionOperation;
  constexpr Theirs kInOurOrder[] = {Theirs::kSUM,       Theirs::kSUB,      Theirs::kPROD,
                                    Theirs::kFLOOR_DIV, Theirs::kCEIL_DIV, Theirs::kMIN,
                                    Theirs::kMAX};
  return kInOurOrder[int(operation)];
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
