// Stand-ins for the builder's shape expressions, which the lean runtime does not have.
#pragma once

#include <NvInferRuntime.h>

#include <deque>

// A constant, or (with a value of -1) a size that is only known at run time.
class Expression final : public nvinfer1::IDimensionExpr, nvinfer1::apiv::VDimensionExpr {
 public:
  explicit Expression(int64_t value) : value_(value) { mImpl = this; }

 private:
  bool isConstant() const override { return value_ >= 0; }
  int64_t getConstantValue() const override { return value_; }
  bool isSizeTensor() const override { return false; }

  int64_t value_;
};

class ExpressionBuilder final : public nvinfer1::IExprBuilder, nvinfer1::apiv::VExprBuilder {
 public:
  using Expr = nvinfer1::IDimensionExpr;

  ExpressionBuilder() { mImpl = this; }
  const Expr* constant(int64_t value) override { return &made_.emplace_back(value); }

 private:
  // No declared shape needs arithmetic, and none depends on the data.
  const Expr* operation(nvinfer1::DimensionOperation, const Expr&, const Expr&) override {
    return nullptr;
  }
  const Expr* declareSizeTensor(int32_t, const Expr&, const Expr&) override { return nullptr; }

  std::deque<Expression> made_;
};
