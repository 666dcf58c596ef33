"""Whether FP16 can hold the constants of a node, for the use that the node makes of them."""

from __future__ import annotations

import numpy as np
import onnx

from boxforge.graph.io.weights import values_of

LARGEST_HALF = float(np.finfo(np.float16).max)
#: FP16 errs by more than this only below 3e-6, among its subnormal values.
_WORST_ERROR = 0.01
#: Their first two inputs are factors, so a large other one magnifies the rounding of a tiny one.
_MULTIPLYING = ("Conv", "ConvTranspose", "Div", "Gemm", "MatMul", "Mul")
_VARIANCE, _USUAL_EPSILON = 4, 1e-5


def fits_half(node: onnx.NodeProto, index: int, tensor: onnx.TensorProto) -> bool:
    """`tensor` is the node's input at `index`."""
    values = np.abs(values_of(tensor))
    values = values[np.isfinite(values)]
    if not (peak := float(values.max(initial=0))):
        return True
    if not holds_peak(peak):
        return False
    if (node.op_type, index) == ("Div", 1):
        return _is_rounded_within(values, values)
    if (node.op_type, index) == ("BatchNormalization", _VARIANCE):
        epsilon = next((one.f for one in node.attribute if one.name == "epsilon"), _USUAL_EPSILON)
        return _is_rounded_within(values, values + epsilon)
    return node.op_type not in _MULTIPLYING or index > 1 or _is_rounded_within(values, peak)


def holds_peak(peak: float) -> bool:
    """Whether a constant of this magnitude neither overflows nor, like an epsilon, vanishes."""
    return peak == 0 or (peak <= LARGEST_HALF and bool(np.float16(peak) > 0))


def _is_rounded_within(values: np.ndarray, size: np.ndarray | float) -> bool:
    return bool((np.abs(values.astype(np.float16) - values) <= _WORST_ERROR * size).all())
