// An op's attributes, checked against its declaration.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "boxforge/boxforge.h"
#include "core/schema.hpp"

namespace boxforge {

bf_type field_type(const AttributeSchema& attribute);

class Attributes {
 public:
  // Throws std::invalid_argument, naming the field at fault.
  Attributes(const OpSchema& schema, const std::vector<bf_field>& fields);

  // A choice reads as its index.
  int32_t integer(std::string_view name) const { return find(name).integers.at(0); }
  float real(std::string_view name) const { return find(name).reals.at(0); }
  const std::vector<float>& reals(std::string_view name) const { return find(name).reals; }
  const std::vector<int32_t>& integers(std::string_view name) const { return find(name).integers; }
  const std::string& choice(std::string_view name) const;

  // Every attribute, in a form that the constructor accepts. The fields point into this object.
  std::vector<bf_field> fields() const;

 private:
  struct Value {
    const AttributeSchema* schema;
    std::vector<int32_t> integers;
    std::vector<float> reals;
  };

  const Value& find(std::string_view name) const;

  std::vector<Value> values_;
};

}  // namespace boxforge
