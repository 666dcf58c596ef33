/* What only the CPU libraries have. There is one for each instruction set: libboxforge_cpu.so runs
 * anywhere, and names the fastest one that this processor can run. */
#pragma once

#include "boxforge/boxforge.h"

#ifdef __cplusplus
extern "C" {
#endif

/* "avx512" or "avx2" for libboxforge_cpu_<name>.so, or "baseline". */
BF_API const char* bf_cpu_best_variant(void);

/* The most threads that one call may use. It starts at 1. */
BF_API void bf_cpu_set_threads(int32_t count);

/* NMS on one list of [count, columns] boxes, with no limit on its result but `max_det`. `classes`
 * may be null. `overlap` and `suppression` index the op's choices. Writes the kept indices, best
 * first, and returns their number, or -1 with the cause in bf_last_error. */
BF_API int32_t bf_cpu_nms(const float* boxes, const float* scores, const int32_t* classes,
                          int32_t count, int32_t columns, float iou_threshold,
                          float score_threshold, int32_t max_det, int32_t overlap,
                          int32_t suppression, int64_t* kept);

#ifdef __cplusplus
}
#endif
