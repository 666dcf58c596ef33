"""What FP16 cannot hold, and the nodes that stay in FP32 for that or because the user says so."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge._util.spelling import closest
from boxforge.errors import InputError
from boxforge.graph.edit import to_graph
from boxforge.graph.op_kinds import MEASURING
from boxforge.graph.query import activations, outputs_of

LARGEST_HALF = float(np.finfo(np.float16).max)
_SMALLEST_NORMAL_HALF = float(np.finfo(np.float16).tiny)
#: Other images will reach higher than those that were seen.
_HEADROOM = 2
#: FP16 errs by more than this only below 3e-6, among its subnormal values.
_WORST_ERROR = 0.01
#: Their first two inputs are factors, so a large other one magnifies the rounding of a tiny one.
_MULTIPLYING = ("Conv", "ConvTranspose", "Div", "Gemm", "MatMul", "Mul")
_VARIANCE, _USUAL_EPSILON = 4, 1e-5


def fits_half(node: gs.Node, index: int, constant: np.ndarray) -> bool:
    """For the use that the node makes of `constant`, which is its input at `index`."""
    values = np.abs(constant)
    if not np.isfinite(values.max(initial=0)):
        values = values[np.isfinite(values)]
    if not (peak := float(values.max(initial=0))):
        return True
    if not _holds_peak(peak):
        return False
    if (node.op, index) == ("Div", 1):
        return _is_rounded_within(values, values)
    if (node.op, index) == ("BatchNormalization", _VARIANCE):
        return _is_rounded_within(values, values + node.attrs.get("epsilon", _USUAL_EPSILON))
    is_tiny_factor = node.op in _MULTIPLYING and index <= 1 and peak < _SMALLEST_NORMAL_HALF
    return not is_tiny_factor or _is_rounded_within(values, peak)


def _holds_peak(peak: float) -> bool:
    """Whether a constant of this magnitude neither overflows nor, like an epsilon, vanishes."""
    return peak == 0 or (peak <= LARGEST_HALF and bool(np.float16(peak) > 0))


def _is_rounded_within(values: np.ndarray, size: np.ndarray | float) -> bool:
    return bool((np.abs(values.astype(np.float16) - values) <= _WORST_ERROR * size).all())


def pins_for_range(graph: gs.Graph, peaks: Mapping[str, float]) -> dict[str, str]:
    """Reasons by a node's output, for the nodes that make or read a tensor that FP16 would ruin."""
    pins, data = {}, activations(graph)
    for node in graph.nodes:
        if node.op in MEASURING:
            continue
        for role, tensors in ("input", node.inputs), ("result", node.outputs):
            for tensor in tensors:
                peak = peaks.get(tensor.name, 0)
                if (tensor.name in data or not _holds_peak(peak)) and (trouble := _trouble(peak)):
                    pins[node.outputs[0].name] = f"its {role} {tensor.name} {trouble}"
    return pins


def _trouble(peak: float) -> str | None:
    if not math.isfinite(peak):
        return "is not always finite"
    if peak * _HEADROOM > LARGEST_HALF:
        return f"reaches {peak:.3g}, and FP16 overflows at {LARGEST_HALF:.0f}"
    if 0 < peak < _SMALLEST_NORMAL_HALF:
        return f"is at most {peak:.3g}, where FP16 has few digits left"
    return None


def pins_asked_for(
    original: onnx.ModelProto, model: onnx.ModelProto, patterns: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Reasons by a node's output, and notes on the patterns whose nodes were all replaced."""
    if not patterns:
        return {}, []
    pins, notes = {}, []
    before, after = to_graph(original).nodes, to_graph(model).nodes
    for pattern in patterns:
        nodes = [*_matching(before, pattern), *_matching(after, pattern)]
        if not nodes:
            close = closest(pattern, sorted({name for node in before for name in _names_of(node)}))
            advice = f"did you mean {close!r}?" if close else "give a name, an op type or a glob"
            raise InputError(f"--keep-fp32 {pattern!r} matches no node: {advice}")
        present = outputs_of(nodes) & outputs_of(after)
        pins.update(dict.fromkeys(present, "--keep-fp32 names it"))
        if not present:
            notes.append(f"--keep-fp32 {pattern!r} names only nodes that were replaced")
    return pins, notes


def _matching(nodes: Sequence[gs.Node], pattern: str) -> list[gs.Node]:
    """A name that holds brackets is meant as it stands."""
    return [node for node in nodes if pattern in _names_of(node)] or [
        node for node in nodes if any(fnmatchcase(name, pattern) for name in _names_of(node))
    ]


def _names_of(node: gs.Node) -> set[str]:
    return {node.name, node.op, *outputs_of([node])} - {""}
