// Spoils a good case in every way that needs no knowledge of its op. Each failure must be logged.
#pragma once

#include <set>
#include <utility>

#include "build_phase.hpp"

class Misuse final : public ILoggerFinder, ILogger {
 public:
  Misuse(IPluginCreatorV3One& creator, const Case& test)
      : creator_(creator), fields_(node_fields(creator, test)), good_(test) {}

  ILogger* findLogger() override { return this; }

  void spoil_fields() {
    const Fields listed = fields_of(creator_.getFieldNames());
    for (const TensorRTPhase phase : {TensorRTPhase::kBUILD, TensorRTPhase::kRUNTIME}) {
      for (size_t index = 0; index < fields_.size(); ++index) {
        spoil_field(index, named(listed, fields_[index].name)->length, phase);
      }
      const auto fails = [&](const PluginFieldCollection* collection) {
        return !PluginPointer(creator_.createPlugin(nullptr, collection, phase));
      };
      const PluginFieldCollection empty = {0, nullptr}, hollow = {1, nullptr},
                                  negative = {-1, fields_.data()};
      failed(fails(nullptr), "no collection");
      failed(fails(&empty), "an empty collection");
      must_fail(fails(&hollow), "a collection without its fields");
      must_fail(fails(&negative), "a negative number of fields");
    }
  }

  void spoil_tensors() {
    plugin_ = own(create(creator_, fields_, TensorRTPhase::kBUILD), "createPlugin");
    spoil_counts();
    std::set<int64_t> sizes;
    for (int index = 0; index < good_.inputs + good_.outputs; ++index) {
      spoil_tensor(index);
      const Dims& dims = good_.descs[index].dims;
      if (index < good_.inputs) sizes.insert(dims.d, dims.d + dims.nbDims);
    }
    // Equal sizes change together, so that many of these are shapes that the op takes.
    for (const int64_t size : sizes) {
      for (const int64_t other : {int64_t(0), int64_t(1), int64_t(INT32_MAX), int64_t(1) << 40}) {
        Call call = good_;
        for (PluginTensorDesc& desc : call.descs) {
          std::replace(desc.dims.d, desc.dims.d + desc.dims.nbDims, size, other);
        }
        if (other != size && builds(call) && other <= 1) run_resized(call);
      }
    }
  }

  int refused = 0, ran = 0;

 private:
  void log(Severity severity, const char*) noexcept override {
    errors_ += severity == Severity::kERROR;
  }

  bool failed(bool fails, const std::string& what) {
    const int errors = std::exchange(errors_, 0);
    require(fails == (errors > 0), what + (fails ? " failed silently" : " logged but succeeded"));
    refused += fails;
    return fails;
  }

  void must_fail(bool fails, const std::string& what) {
    require(failed(fails, what), what + " was accepted");
  }

  void spoil_field(size_t index, int longest, TensorRTPhase phase) {
    const PluginField good = fields_[index];
    const auto fails = [&](const PluginField& field) {
      Fields fields = fields_;
      fields[index] = field;
      return !PluginPointer(create(creator_, fields, phase));
    };
    const std::string name = good.name;
    for (int type = 0; type <= int(PluginFieldType::kUNKNOWN) + 8; ++type) {
      if (PluginFieldType(type) == good.type) continue;
      must_fail(fails({good.name, good.data, PluginFieldType(type), good.length}),
                name + " of another type");
    }
    for (const int length : {0, -1, INT32_MIN}) {
      must_fail(fails({good.name, good.data, good.type, length}), name + " without a length");
    }
    must_fail(fails({good.name, nullptr, good.type, good.length}), name + " without data");
    must_fail(fails({nullptr, good.data, good.type, good.length}), name + " without a name");
    must_fail(fails({"?", good.data, good.type, good.length}), name + " misnamed");
    Bytes longer = bytes_of(good);
    longer.resize(4 * (longest + good.length));
    must_fail(fails({good.name, longer.data(), good.type, longest + good.length}),
              name + " too long");
    for (const char byte : {'\0', '\x7f', '\xff'}) {  // Zero, huge, and negative or not a number.
      const Bytes filled(bytes_of(good).size(), byte);
      failed(fails({good.name, filled.data(), good.type, good.length}), name + " at an extreme");
    }
  }

  void spoil_counts() {
    IPluginV3OneBuild& build = for_build(*plugin_);
    for (const auto& [inputs, outputs] : {std::pair{0, 0},
                                          {-1, good_.outputs},
                                          {good_.inputs - 1, good_.outputs},
                                          {good_.inputs + 1, good_.outputs},
                                          {good_.inputs, good_.outputs - 1},
                                          {good_.inputs, good_.outputs + 1}}) {
      // Null arrays, since nothing may be read before the counts are checked.
      ExpressionBuilder builder(1);
      const std::string what = "a wrong number of tensors";
      must_fail(build.getOutputDataTypes(nullptr, outputs, nullptr, inputs), what);
      must_fail(build.getOutputShapes(nullptr, inputs, nullptr, 0, nullptr, outputs, builder),
                what);
      must_fail(!build.supportsFormatCombination(0, nullptr, inputs, outputs), what);
      must_fail(build.configurePlugin(nullptr, inputs, nullptr, outputs), what);
      must_fail(!build.getWorkspaceSize(nullptr, inputs, nullptr, outputs), what);
      must_fail(for_runtime(*plugin_).onShapeChange(nullptr, inputs, nullptr, outputs), what);
    }
  }

  void spoil_tensor(int index) {
    const Profile profile = profile_of({good_});
    Bytes workspace(for_build(*plugin_).getWorkspaceSize(profile.data(), good_.inputs,
                                                         &profile[good_.inputs], good_.outputs));
    const auto refuse = [&](const char* what, auto spoil) {
      Call call = good_;
      spoil(call.descs[index]);
      require(!builds(call) || index >= call.inputs, std::string(what) + " was built");
      failed(call.set_shapes(*plugin_), what);
      must_fail(call.enqueue(*plugin_, workspace), what);
    };
    const int rank = good_.descs[index].dims.nbDims;
    for (const int other : {-1, 0, rank - 1, rank + 1, int(Dims::MAX_DIMS)}) {
      if (other != rank) refuse("a wrong rank", [&](auto& desc) { desc.dims.nbDims = other; });
    }
    for (int axis = 0; axis < rank; ++axis) {
      for (const int64_t size : {int64_t(-1), int64_t(-2), int64_t(1) << 40}) {
        refuse("an impossible size", [&](auto& desc) { desc.dims.d[axis] = size; });
      }
      for (const int64_t size : {int64_t(0), good_.descs[index].dims.d[axis] + 1}) {
        Call call = good_;
        call.descs[index].dims.d[axis] = size;
        if (index >= call.inputs) {
          must_fail(call.enqueue(*plugin_, workspace), "an output of another size");
        } else if (builds(call)) {
          run_resized(call);
        }
      }
    }
    refuse("a wrong type", [](auto& desc) { desc.type = DataType::kINT8; });
    refuse("a wrong layout", [](auto& desc) { desc.format = TensorFormat::kCHW32; });
    Call call = good_;
    Bytes none;
    if (!workspace.empty()) must_fail(call.enqueue(*plugin_, none), "no workspace");
    call.contents[index].clear();
    must_fail(call.enqueue(*plugin_, workspace), "a null tensor");
  }

  // With `take_shapes`, the outputs get the shapes that the plugin gives them.
  bool builds(Call& call, bool take_shapes = false) {
    IPluginV3OneBuild& build = for_build(*plugin_);
    const int inputs = call.inputs, outputs = call.outputs;
    ExpressionBuilder builder(1);
    std::vector<DimsExprs> shapes = input_shapes({call}, builder);
    const Profile profile = profile_of({call});
    if (failed(build.getOutputShapes(shapes.data(), inputs, nullptr, 0, &shapes[inputs], outputs,
                                     builder),
               "getOutputShapes") ||
        failed(build.configurePlugin(profile.data(), inputs, &profile[inputs], outputs),
               "configurePlugin")) {
      return false;
    }
    for (int index = inputs; take_shapes && index < inputs + outputs; ++index) {
      for (int axis = 0; axis < shapes[index].nbDims; ++axis) {
        call.descs[index].dims.d[axis] = Expression::of(*shapes[index].d[axis]).values[0];
      }
    }
    return true;
  }

  // Shapes that the plugin agreed to build for must run, within buffers of exactly their size.
  void run_resized(Call call) {
    builds(call, true);
    for (size_t index = 0; index < call.descs.size(); ++index) {
      const PluginTensorDesc& desc = call.descs[index];
      size_t size = desc.type == DataType::kHALF ? 2 : 4;
      for (int axis = 0; axis < desc.dims.nbDims; ++axis) {
        const bool padded = desc.format == TensorFormat::kHWC8 && axis == desc.dims.nbDims - 3;
        size *= padded ? (desc.dims.d[axis] + 7) / 8 * 8 : desc.dims.d[axis];
      }
      call.contents[index].resize(size);
      call.contents[index].shrink_to_fit();
    }
    Bytes workspace(build_for(for_build(*plugin_), {call}));
    require(!call.set_shapes(*plugin_) && !call.enqueue(*plugin_, workspace),
            "a shape that was built does not run");
    ++ran;
  }

  IPluginCreatorV3One& creator_;
  const Fields fields_;
  const Call good_;
  PluginPointer plugin_;
  int errors_ = 0;
};
