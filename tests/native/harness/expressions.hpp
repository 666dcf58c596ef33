// Stand-ins for the builder's shape expressions, which the lean runtime does not have.
#pragma once

#include <NvInferRuntime.h>

#include <algorithm>
#include <deque>
#include <limits>
#include <vector>

// A size, held as the value that it takes in each case.
class Expression final : public nvinfer1::IDimensionExpr, nvinfer1::apiv::VDimensionExpr {
 public:
  Expression(std::vector<int64_t> values, bool constant)
      : values(std::move(values)), constant(constant) {
    mImpl = this;
  }

  static const Expression& of(const nvinfer1::IDimensionExpr& expression) {
    return static_cast<const Expression&>(expression);
  }

  const std::vector<int64_t> values;
  const bool constant;

 private:
  bool isConstant() const override { return constant; }
  int64_t getConstantValue() const override {
    return constant ? values[0] : std::numeric_limits<int64_t>::min();
  }
  bool isSizeTensor() const override { return false; }
};

class ExpressionBuilder final : public nvinfer1::IExprBuilder, nvinfer1::apiv::VExprBuilder {
 public:
  using Expr = nvinfer1::IDimensionExpr;
  using Operation = nvinfer1::DimensionOperation;

  explicit ExpressionBuilder(size_t cases) : cases_(cases) { mImpl = this; }

  // A size that is only known at run time.
  const Expr* symbol(std::vector<int64_t> values) {
    return &made_.emplace_back(std::move(values), false);
  }

  const Expr* constant(int64_t value) override {
    return &made_.emplace_back(std::vector<int64_t>(cases_, value), true);
  }

  // Null for a division by zero.
  const Expr* operation(Operation operation, const Expr& first, const Expr& second) override {
    const Expression &a = Expression::of(first), &b = Expression::of(second);
    const bool divides = operation == Operation::kFLOOR_DIV || operation == Operation::kCEIL_DIV;
    std::vector<int64_t> values;
    for (size_t index = 0; index < cases_; ++index) {
      if (divides && b.values[index] == 0) return nullptr;
      values.push_back(apply(operation, a.values[index], b.values[index]));
    }
    return &made_.emplace_back(std::move(values), a.constant && b.constant);
  }

 private:
  static int64_t floor_divide(int64_t a, int64_t b) {
    return a / b - (a % b && (a < 0) != (b < 0));
  }

  static int64_t apply(Operation operation, int64_t a, int64_t b) {
    switch (operation) {
      case Operation::kSUM:
        return a + b;
      case Operation::kPROD:
        return a * b;
      case Operation::kMAX:
        return std::max(a, b);
      case Operation::kMIN:
        return std::min(a, b);
      case Operation::kSUB:
        return a - b;
      case Operation::kEQUAL:
        return a == b;
      case Operation::kLESS:
        return a < b;
      case Operation::kFLOOR_DIV:
        return floor_divide(a, b);
      default:
        return -floor_divide(-a, b);
    }
  }

  // No declared shape depends on the data.
  const Expr* declareSizeTensor(int32_t, const Expr&, const Expr&) override { return nullptr; }

  const size_t cases_;
  std::deque<Expression> made_;
};
