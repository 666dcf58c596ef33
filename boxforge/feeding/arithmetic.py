"""Follows an image through the arithmetic that a graph starts with, to see what range it takes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge.graph.constants import Constants
from boxforge.graph.edit import to_graph
from boxforge.graph.op_kinds import MEASURING, op_set

_RESHAPING = op_set("Identity Cast CastLike Transpose Reshape Squeeze Unsqueeze")
_MOVING = _RESHAPING | op_set("Slice Split Gather Resize Pad")
_AFFINE = op_set("Add Sub Mul Div BatchNormalization")
#: What exporters leave between a stored mean or scale and its reader.
_PREPARING = _RESHAPING | op_set("Constant Concat Reciprocal Mul Div")
#: Divisors in use run from ImageNet's std of 57 to 256, and means from about 100 to 128.
_BYTE_DIVISORS, _BYTE_MEANS = (30, 300), (30, 256)


class Affine(NamedTuple):
    """A tensor as gain x input + offset, with one value or one for each channel."""

    gain: np.ndarray
    offset: np.ndarray


def own_normalisation(model: onnx.ModelProto, image: str) -> str | None:
    """What the graph does to its image, if that only makes sense for pixels of 0 to 255."""
    if not _meets_arithmetic(model, image):
        return None
    with np.errstate(all="ignore"):
        findings = [_for_bytes(affine) for affine in _as_layers_see_it(model, image)]
    return findings[0] if findings and all(findings) else None


def _for_bytes(affine: Affine) -> str | None:
    steps = [
        f"{verb} {'/'.join(dict.fromkeys(f'{value:.4g}' for value in values))}"
        for verb, values, (low, high) in [
            ("subtracts", -affine.offset / affine.gain, _BYTE_MEANS),
            ("divides by", 1 / abs(affine.gain), _BYTE_DIVISORS),
        ]
        if ((low <= values) & (values <= high)).all()
    ]
    return " and ".join(steps) or None


def _meets_arithmetic(model: onnx.ModelProto, image: str) -> bool:
    """Most models start with a layer, which shows without importing their graph."""
    moved = {image}
    for node in (node for node in model.graph.node if not moved.isdisjoint(node.input)):
        if node.op_type in _AFFINE:
            return True
        if node.op_type in _MOVING or node.op_type == "Concat":
            moved.update(node.output)
    return False


def _as_layers_see_it(model: onnx.ModelProto, image: str) -> Iterator[Affine]:
    graph = to_graph(model)
    constants = Constants(graph, model, through=_PREPARING)
    followed = {image: Affine(np.ones(1), np.zeros(1))}
    for node in graph.nodes:
        seen = [followed[tensor.name] for tensor in node.inputs if tensor.name in followed]
        if not seen or node.op in MEASURING:
            continue
        if node.op in _MOVING:
            if node.inputs[0].name in followed:
                followed |= {tensor.name: seen[0] for tensor in node.outputs if tensor.name}
        elif (result := _stepped(node, seen, constants)) is not None:
            followed[node.outputs[0].name] = result
        else:
            yield from seen


def _stepped(node: gs.Node, seen: list[Affine], constants: Constants) -> Affine | None:
    (gain, offset), kind = seen[0], node.op
    if kind == "Concat" and len(seen) == len(node.inputs):
        gains, offsets = np.concatenate([np.broadcast_arrays(*part) for part in seen], axis=1)
        if (gains == gains[0]).all() and (offsets == offsets[0]).all():
            return Affine(gains[:1], offsets[:1])
        return Affine(gains, offsets) if len(gains) == 3 else None
    operands = (_few(tensor, constants) for tensor in node.inputs if kind in _AFFINE)
    known = [values for values in operands if values is not None]
    if len(known) != len(node.inputs) - 1 or not known:
        return None
    comes_first, value = node.inputs[0] not in constants, known[0]
    if kind == "Add":
        return Affine(gain, offset + value)
    if kind == "Sub":
        return Affine(gain, offset - value) if comes_first else Affine(-gain, value - offset)
    if kind == "Mul":
        return Affine(gain * value, offset * value)
    if kind == "Div" and comes_first:
        return Affine(gain / value, offset / value)
    if kind == "BatchNormalization" and comes_first:  # Its learned scale says nothing of pixels.
        spread = np.sqrt(known[3] + 1e-5)
        return Affine(gain / spread, (offset - known[2]) / spread)
    return None


def _few(tensor: gs.Tensor, constants: Constants) -> np.ndarray | None:
    """A constant's one value, or one for each channel."""
    with contextlib.suppress(ValueError, TypeError, KeyError):  # onnxruntime explains these later.
        if (values := constants.value(tensor)) is not None and values.size in (1, 3):
            return values.astype(float).ravel()
    return None
