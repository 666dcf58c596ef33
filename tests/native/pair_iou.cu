// One pair's IoU, given sine and cosine, as a kernel whose instructions can be counted.
#include "boxforge/overlap.hpp"

extern "C" __global__ void pair_iou(const boxforge::Rectangle* a, const boxforge::Rectangle* b,
                                    float* overlaps) {
  overlaps[threadIdx.x] = boxforge::RotatedIou::between(a[threadIdx.x], b[threadIdx.x]);
}
