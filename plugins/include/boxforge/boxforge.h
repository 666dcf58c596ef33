/* The C interface. The CPU library takes host pointers, and the CUDA library device pointers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define BF_API __attribute__((visibility("default")))
#define BF_MAX_RANK 8

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { BF_FLOAT32, BF_FLOAT16, BF_INT32, BF_CHAR, BF_OTHER_TYPE } bf_type;

/* BF_HWC8 stores the channels of a [B, C, H, W] tensor last, padded to a multiple of 8. */
typedef enum { BF_LINEAR, BF_HWC8, BF_OTHER_LAYOUT } bf_layout;

/* An attribute. `length` counts elements; a string may or may not count its NUL. */
typedef struct {
  const char* name;
  const void* data;
  bf_type type;
  int32_t length;
} bf_field;

typedef struct {
  void* data;
  bf_type type;
  bf_layout layout;
  int32_t rank;
  int64_t dims[BF_MAX_RANK];
} bf_tensor;

typedef struct bf_op bf_op;

/* Each of these returns 0, or leaves the cause of its failure in bf_last_error. */
BF_API int bf_op_create(const char* name, const bf_field* fields, int32_t field_count, bf_op** op);
/* The size also serves every smaller shape. `data` is not read. */
BF_API int bf_op_workspace_size(const bf_op* op, const bf_tensor* inputs, int32_t input_count,
                                size_t* size);
/* `workspace` may hold anything, and is aligned to 16 bytes. `stream` is a cudaStream_t. */
BF_API int bf_op_run(const bf_op* op, const bf_tensor* inputs, int32_t input_count,
                     const bf_tensor* outputs, int32_t output_count, void* workspace, void* stream);

BF_API void bf_op_destroy(bf_op* op);
/* The calling thread's last error. */
BF_API const char* bf_last_error(void);

#ifdef __cplusplus
}
#endif
