// What the builder asks of a plugin: types, shapes, formats and workspace.
#pragma once

#include "call.hpp"
#include "expressions.hpp"

// The inputs' shapes, then room for the outputs'.
inline std::vector<DimsExprs> input_shapes(const std::vector<Call>& calls,
                                           ExpressionBuilder& builder) {
  const Profile profile = profile_of(calls);
  std::vector<DimsExprs> shapes(profile.size());
  for (int index = 0; index < calls[0].inputs; ++index) {
    const Dims& dims = profile[index].desc.dims;
    shapes[index].nbDims = dims.nbDims;
    for (int axis = 0; axis < dims.nbDims; ++axis) {
      std::vector<int64_t> sizes;
      for (const Call& call : calls) sizes.push_back(call.descs[index].dims.d[axis]);
      shapes[index].d[axis] =
          dims.d[axis] == -1 ? builder.symbol(sizes) : builder.constant(sizes[0]);
    }
  }
  return shapes;
}

inline void check_types_and_shapes(IPluginV3OneBuild& build, const std::vector<Call>& calls) {
  const int inputs = calls[0].inputs, outputs = calls[0].outputs;
  require(build.getNbOutputs() == outputs, "getNbOutputs is wrong");
  ExpressionBuilder builder(calls.size());
  std::vector<DimsExprs> shapes = input_shapes(calls, builder);
  std::vector<DataType> types(inputs + outputs, DataType::kBOOL);
  for (int index = 0; index < inputs; ++index) types[index] = calls[0].descs[index].type;
  require(!build.getOutputDataTypes(&types[inputs], outputs, types.data(), inputs),
          "getOutputDataTypes failed");
  require(
      !build.getOutputShapes(shapes.data(), inputs, nullptr, 0, &shapes[inputs], outputs, builder),
      "getOutputShapes failed");
  for (size_t which = 0; which < calls.size(); ++which) {
    for (int index = inputs; index < inputs + outputs; ++index) {
      const PluginTensorDesc& want = calls[which].descs[index];
      require(types[index] == want.type, "an output has the wrong type");
      require(shapes[index].nbDims == want.dims.nbDims, "an output has the wrong rank");
      for (int axis = 0; axis < want.dims.nbDims; ++axis) {
        const IDimensionExpr* size = shapes[index].d[axis];
        require(size && Expression::of(*size).values[which] == want.dims.d[axis],
                "an output has the wrong size");
      }
    }
  }
}

inline void check_formats(IPluginV3OneBuild& build, const Profile& profile, int inputs,
                          int outputs) {
  for (int position = 0; position < inputs + outputs; ++position) {
    // Later positions are not set yet, so reading one is out of bounds here.
    Profile known(profile.begin(), profile.begin() + position + 1);
    const auto supported = [&] {
      return build.supportsFormatCombination(position, known.data(), inputs, outputs);
    };
    require(supported(), "the case's own format is refused");
    known[position].desc.format = TensorFormat::kCHW32;
    require(!supported(), "an unreadable layout is accepted");
    known[position].desc.format = TensorFormat::kLINEAR;
    const bool is_int8 = profile[position].desc.type == DataType::kINT8;
    const bool is_half = profile[position].desc.type == DataType::kHALF;
    const DataType other_float = is_half ? DataType::kFLOAT : DataType::kHALF;
    known[position].desc.type = position < inputs && !is_int8 ? DataType::kINT8 : other_float;
    require(!supported(), "a wrong type is accepted");
  }
}

// Returns the size of the one workspace that must serve every call.
inline size_t build_for(IPluginV3OneBuild& build, const std::vector<Call>& calls) {
  const int inputs = calls[0].inputs, outputs = calls[0].outputs;
  const Profile profile = profile_of(calls);
  require(build.getTimingCacheID(), "there is no timing cache id");
  check_types_and_shapes(build, calls);
  check_formats(build, profile, inputs, outputs);
  require(!build.configurePlugin(profile.data(), inputs, &profile[inputs], outputs),
          "configurePlugin failed");
  const size_t size = build.getWorkspaceSize(profile.data(), inputs, &profile[inputs], outputs);
  for (const Call& call : calls) {
    const Profile alone = profile_of({call});
    require(build.getWorkspaceSize(alone.data(), inputs, &alone[inputs], outputs) <= size,
            "a smaller shape needs more workspace than the largest");
  }
  return size;
}
