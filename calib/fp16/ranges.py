"""The nodes that need FP32 for the values that they meet, or because the user says so."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx

from boxforge._util.spelling import closest
from boxforge.calib.fp16.constants import LARGEST_HALF, holds_peak
from boxforge.calib.typed_graph import MEASURING, from_inputs
from boxforge.errors import InputError

#: Other images will reach higher than those that were seen.
_HEADROOM = 2
_SMALLEST_NORMAL_HALF = float(np.finfo(np.float16).tiny)
ASKED = "--keep-fp32 names it"


def pins_for_range(model: onnx.ModelProto, peaks: Mapping[str, float]) -> dict[str, str]:
    """Reasons by a node's output, for the nodes that make or read a tensor that FP16 would ruin."""
    pins, data = {}, from_inputs(model)
    for node in model.graph.node:
        if node.op_type in MEASURING:
            continue
        for role, names in ("input", node.input), ("result", node.output):
            for name in names:
                peak = peaks.get(name, 0)
                if (name in data or not holds_peak(peak)) and (trouble := _trouble(peak)):
                    pins[node.output[0]] = f"its {role} {name} {trouble}"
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
    pins, notes = {}, []
    made = {name for node in model.graph.node for name in node.output}
    for pattern in patterns:
        nodes = [*_matching(original, pattern), *_matching(model, pattern)]
        if not nodes:
            names = {name for node in original.graph.node for name in _names_of(node)}
            close = closest(pattern, sorted(names))
            advice = f"did you mean {close!r}?" if close else "give a name, an op type or a glob"
            raise InputError(f"--keep-fp32 {pattern!r} matches no node: {advice}")
        present = made.intersection(name for node in nodes for name in node.output if name)
        pins.update(dict.fromkeys(present, ASKED))
        if not present:
            notes.append(f"--keep-fp32 {pattern!r} names only nodes that were replaced")
    return pins, notes


def _matching(model: onnx.ModelProto, pattern: str) -> list[onnx.NodeProto]:
    """A name that holds brackets is meant as it stands."""
    nodes = model.graph.node
    return [node for node in nodes if pattern in _names_of(node)] or [
        node for node in nodes if any(fnmatchcase(name, pattern) for name in _names_of(node))
    ]


def _names_of(node: onnx.NodeProto) -> list[str]:
    return list(filter(None, [node.name, node.op_type, *node.output]))
