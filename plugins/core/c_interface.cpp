#include "core/guarded.hpp"
#include "core/op.hpp"

using boxforge::guarded;

struct bf_op : boxforge::Op {
  using Op::Op;
};

int bf_op_create(const char* name, const bf_field* fields, int32_t field_count, bf_op** op) {
  return guarded(name && op && (field_count == 0 || (fields && field_count > 0)),
                 [&] { *op = new bf_op(name, {fields, fields + field_count}); });
}

int bf_op_workspace_size(const bf_op* op, const bf_tensor* inputs, int32_t input_count,
                         size_t* size) {
  return guarded(op && size, [&] { *size = op->workspace_size(inputs, input_count); });
}

int bf_op_run(const bf_op* op, const bf_tensor* inputs, int32_t input_count,
              const bf_tensor* outputs, int32_t output_count, void* workspace, void* stream) {
  return guarded(op,
                 [&] { op->run(inputs, input_count, outputs, output_count, workspace, stream); });
}

int bf_op_prepare(const bf_op* op, const bf_tensor* inputs, int32_t input_count,
                  int32_t general_only, bf_plan* plan) {
  return guarded(op && plan,
                 [&] { *plan = op->prepare(inputs, input_count, general_only).described(); });
}

int bf_op_run_with(const bf_op* op, const bf_tensor* inputs, int32_t input_count,
                   const bf_tensor* outputs, int32_t output_count, void* workspace, void* stream,
                   const bf_run_options* options) {
  return guarded(op && options, [&] {
    op->run(inputs, input_count, outputs, output_count, workspace, stream, *options);
  });
}

int32_t bf_workspace_revision(void) { return boxforge::kWorkspaceRevision; }

void bf_op_destroy(bf_op* op) { delete op; }

const char* bf_last_error(void) { return boxforge::last_error.c_str(); }
