// The C++ form of the op declarations in boxforge/ops.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace boxforge {

enum class AttributeKind { kInt, kFloat, kFloats, kChoice };

struct AttributeSchema {
  std::string name;
  AttributeKind kind;
  std::vector<double> default_value;  // Empty where it is required. A choice is its index.
  double low, high;
  std::vector<std::string> choices;
  int max_length;
};

enum class DimKind { kFixed, kSymbol, kEntrySymbol, kMultiple, kByChoice };

struct DimSchema {
  DimKind kind;
  std::string name;
  std::vector<int64_t> numbers;
};

enum class TypeRule { kMap, kFloat, kFloat32, kInt32 };

struct TensorSchema {
  std::string name;
  TypeRule type;
  std::vector<DimSchema> dims;
  std::string each, when_attribute, when_choice;
};

struct OpSchema {
  std::string name, version;
  bool is_plugin;
  std::vector<AttributeSchema> attributes;
  std::vector<TensorSchema> inputs, outputs;
};

inline const std::vector<OpSchema>& op_schemas() {
  static const std::vector<OpSchema> schemas = {
#include "core/schemas.inc"
  };
  return schemas;
}

}  // namespace boxforge
