// Prints each of the stand-in builder's operations on pairs. Usage: shape_arithmetic A B ...
#include <cstdio>
#include <cstdlib>

#include "expressions.hpp"

int main(int count, char** arguments) {
  using Operation = nvinfer1::DimensionOperation;
  ExpressionBuilder stand_in(1);
  nvinfer1::IExprBuilder& builder = stand_in;
  for (int index = 1; index + 1 < count; index += 2) {
    const auto* a = stand_in.symbol({std::atoll(arguments[index])});
    const auto* b = builder.constant(std::atoll(arguments[index + 1]));
    for (int operation = 0; operation <= int(Operation::kCEIL_DIV); ++operation) {
      const auto* result = builder.operation(Operation(operation), *a, *b);
      if (!result || result->isConstant()) return 1;
      std::printf("%lld ", static_cast<long long>(Expression::of(*result).values[0]));
    }
  }
}
