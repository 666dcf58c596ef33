"""Puts into words why the rounding of some steps ruins a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from boxforge.calib.fp16.lowering import LARGEST_HALF
from boxforge.calib.int8.histogram import LEVELS
from boxforge.calib.typed_graph import op_types
from boxforge.graph.io.weights import values_of
from boxforge.verify.layers.measure import percent, rms
from boxforge.verify.layers.opening import QUANTISE
from boxforge.verify.layers.routes import Route
from boxforge.verify.layers.steps import Arrays, Step

#: A short name for the kind of fault, and the facts.
Cause = tuple[str, str]
_SMALLEST_NORMAL_HALF = float(np.finfo(np.float16).tiny)
_SUMMING = op_types(
    "Add BatchNormalization Conv ConvTranspose Gemm GlobalAveragePool GroupNormalization "
    "InstanceNormalization LayerNormalization MatMul ReduceMean ReduceSum Sub Sum"
)
#: A sum this many times smaller than its operands has lost three bits.
_CANCELLING = 8


def of_fp16(pinned: Sequence[Step], exact: Arrays, last: Step, found: np.ndarray) -> Cause:
    """`exact` is what the `pinned` steps read and make. Their rounding made `last` give `found`."""
    sizes = {name: np.abs(one[np.isfinite(one)]) for name, one in exact.items()}
    for name, one in sizes.items():
        if (peak := one.max(initial=0)) > LARGEST_HALF:
            return "overflow", f"{name} reaches {peak:.3g}, and FP16 ends at {LARGEST_HALF:.0f}"
    for name, one in sizes.items():
        if one.any() and (usual := np.median(one[one > 0])) < _SMALLEST_NORMAL_HALF:
            return "underflow", f"{name} is about {usual:.2g}, where FP16 has few digits or none"
    for step in pinned:
        operands = max((rms(exact[name]) for name in step.reads), default=0)
        if step.node.op_type in _SUMMING and operands > _CANCELLING * rms(exact[step.name]):
            return "cancellation", (
                f"{step.node.name} makes values of about {rms(exact[step.name]):.2g} from rounded "
                f"ones of about {operands:.3g}"
            )
    if not np.isfinite(found).all():
        return "not finite", f"{last.node.op_type} has no finite result for a rounded input"
    return "amplification", f"{last.node.op_type} magnifies the rounding of its operands"


def of_quantising(
    pinned: Sequence[Step], exact: Arrays, share_due_to: Callable[[Step, Arrays], float]
) -> Cause | None:
    """`share_due_to` tells what share of the error a step causes with only these inputs changed."""
    quantised = [one for one in pinned if one.converted.precision == "int8"]
    coarsest = 1 / _CANCELLING, "INT8 is too coarse for the weights, or the terms cancel"
    for step in quantised:
        for name, scale in _scales(step.converted).items():
            values, reach = exact[name], LEVELS * scale
            sizes, clipped = np.abs(values), values.clip(-reach, reach)
            if sizes.max(initial=0) > reach and share_due_to(step, {name: clipped}) ** 2 > 0.5:
                return "clipped range", (
                    f"{name} reaches {sizes.max():.3g}, and {percent((sizes > reach).mean())} of "
                    f"it lies beyond {reach:.3g}, where its INT8 range ends"
                )
            spread = _usual_spread(values, 1 if values.ndim > 3 else -1)
            facts = (
                f"{name} is quantised in steps of {scale:.2g} up to {reach:.3g}, and its median "
                f"channel varies by {spread:.2g}"
            )
            coarsest = max(coarsest, (scale / (spread or scale), facts))
    return ("coarse range", coarsest[1]) if quantised else None


def _scales(route: Route) -> dict[str, float]:
    """Of the tensors that it reads through a symmetric quantiser."""
    sources, scales = {name: name for name in route.reads}, {}
    for node in route.nodes:
        if node.op_type in ("Cast", "Identity") and node.input[0] in sources:
            sources[node.output[0]] = sources[node.input[0]]
        elif node.op_type == QUANTISE and node.input[0] in sources:
            coding = [route.constants[name] for name in node.input[1:] if name in route.constants]
            if len(coding) == 2 and coding[1].data_type == TensorProto.INT8:
                scales[sources[node.input[0]]] = float(values_of(coding[0]).max())
    return scales


def _usual_spread(values: np.ndarray, axis: int) -> float:
    values = np.atleast_2d(values)
    return float(np.median(np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).std(1)))
