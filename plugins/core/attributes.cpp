#include "core/attributes.hpp"

#include <algorithm>
#include <cstring>
#include <sstream>
#include <stdexcept>

namespace boxforge {
namespace {

[[noreturn]] void reject(const AttributeSchema& attribute) {
  std::ostringstream message;
  message.precision(10);
  message << attribute.name << " must be ";
  if (attribute.kind == AttributeKind::kChoice) {
    message << "a string, one of:";
    for (const std::string& choice : attribute.choices) message << ' ' << choice;
  } else {
    if (attribute.max_length > 1) message << "1 to ";
    message << attribute.max_length << (field_type(attribute) == BF_INT32 ? " int32" : " float32")
            << " from " << attribute.low << " to " << attribute.high;
  }
  throw std::invalid_argument(message.str());
}

// A field read from an engine file need not be aligned.
template <class Element>
Element element(const bf_field& field, int index) {
  Element value;
  std::memcpy(&value, static_cast<const char*>(field.data) + index * sizeof value, sizeof value);
  return value;
}

std::vector<double> parse(const AttributeSchema& attribute, const bf_field& field) {
  if (field.type != field_type(attribute) || !field.data || field.length < 1) reject(attribute);
  if (attribute.kind == AttributeKind::kChoice) {
    const char* text = static_cast<const char*>(field.data);
    const std::string_view given(text, field.length - (text[field.length - 1] == '\0'));
    const auto found = std::find(attribute.choices.begin(), attribute.choices.end(), given);
    if (found == attribute.choices.end()) reject(attribute);
    return {double(found - attribute.choices.begin())};
  }
  if (field.length > attribute.max_length) reject(attribute);
  std::vector<double> numbers;
  for (int index = 0; index < field.length; ++index) {
    const double number = field.type == BF_INT32 ? double(element<int32_t>(field, index))
                                                 : double(element<float>(field, index));
    // A limit such as 0.1 must let the float nearest to it pass.
    const auto limit = [&](double exact) {
      return field.type == BF_INT32 ? exact : double(float(exact));
    };
    if (!(number >= limit(attribute.low) && number <= limit(attribute.high))) reject(attribute);
    numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

bf_type field_type(const AttributeSchema& attribute) {
  if (attribute.kind == AttributeKind::kChoice) return BF_CHAR;
  const bool is_whole =
      attribute.kind == AttributeKind::kInt || attribute.kind == AttributeKind::kInts;
  return is_whole ? BF_INT32 : BF_FLOAT32;
}

Attributes::Attributes(const OpSchema& schema, const std::vector<bf_field>& fields) {
  for (const bf_field& field : fields) {
    const std::string name = field.name ? field.name : "";
    const auto declares = [&](const AttributeSchema& attribute) { return attribute.name == name; };
    if (std::none_of(schema.attributes.begin(), schema.attributes.end(), declares)) {
      throw std::invalid_argument(schema.name + " has no attribute '" + name + "'");
    }
  }
  for (const AttributeSchema& attribute : schema.attributes) {
    std::vector<double> numbers = attribute.default_value;
    for (const bf_field& field : fields) {
      if (attribute.name == field.name) numbers = parse(attribute, field);
    }
    if (numbers.empty()) {
      throw std::invalid_argument(schema.name + " needs the attribute " + attribute.name);
    }
    Value& value = values_.emplace_back(Value{&attribute, {}, {numbers.begin(), numbers.end()}});
    if (field_type(attribute) != BF_FLOAT32) value.integers.assign(numbers.begin(), numbers.end());
  }
}

const std::string& Attributes::choice(std::string_view name) const {
  const Value& value = find(name);
  return value.schema->choices.at(value.integers.at(0));
}

std::vector<bf_field> Attributes::fields() const {
  std::vector<bf_field> fields;
  for (const Value& value : values_) {
    bf_field field = {value.schema->name.c_str(), value.integers.data(), field_type(*value.schema),
                      int32_t(value.reals.size())};
    if (field.type == BF_CHAR) {
      const std::string& text = value.schema->choices[value.integers[0]];
      field.data = text.c_str();
      field.length = int32_t(text.size() + 1);
    } else if (field.type == BF_FLOAT32) {
      field.data = value.reals.data();
    }
    fields.push_back(field);
  }
  return fields;
}

const Attributes::Value& Attributes::find(std::string_view name) const {
  for (const Value& value : values_) {
    if (value.schema->name == name) return value;
  }
  throw std::logic_error("undeclared attribute " + std::string(name));
}

}  // namespace boxforge
