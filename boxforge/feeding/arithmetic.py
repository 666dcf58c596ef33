"""Follows an image through the arithmetic that a graph starts with, to see what range it takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx

from boxforge.graph.io.weights import values_of

_MOVING = (
    "Identity", "Cast", "CastLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice",
    "Split", "Gather", "Resize", "Pad",
)  # fmt: skip
_RESHAPING = ("Identity", "Cast", "CastLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze")
#: Divisors in use run from ImageNet's std of 57 to 256, and means from about 100 to 128.
_BYTE_DIVISORS, _BYTE_MEANS = (30, 300), (30, 256)


class Affine(NamedTuple):
    """A tensor as gain x input + offset, with one value or one for each channel."""

    gain: np.ndarray
    offset: np.ndarray


def own_normalisation(model: onnx.ModelProto, image: str) -> str | None:
    """What the graph does to its image, if that only makes sense for pixels of 0 to 255."""
    with np.errstate(all="ignore"):
        findings = [_for_bytes(one) for one in _as_layers_see_it(model.graph, image)]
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


def _as_layers_see_it(graph: onnx.GraphProto, image: str) -> Iterator[Affine]:
    constants = {one.name: values for one in graph.initializer if (values := _few(one)) is not None}
    followed = {image: Affine(np.ones(1), np.zeros(1))}
    for node in graph.node:
        seen = [followed[name] for name in node.input if name in followed]
        if not seen:
            if (values := _constant(node, constants)) is not None:
                constants[node.output[0]] = values
        elif node.op_type in _MOVING:
            followed |= dict.fromkeys(node.output if node.input[0] in followed else (), seen[0])
        elif (result := _stepped(node, seen, constants)) is not None:
            followed[node.output[0]] = result
        elif node.op_type not in ("Shape", "Size"):
            yield from seen


def _stepped(
    node: onnx.NodeProto, seen: list[Affine], constants: dict[str, np.ndarray]
) -> Affine | None:
    (gain, offset), kind = seen[0], node.op_type
    if kind == "Concat" and len(seen) == len(node.input):
        gains, offsets = np.concatenate([np.broadcast_arrays(*one) for one in seen], axis=1)
        if (gains == gains[0]).all() and (offsets == offsets[0]).all():
            return Affine(gains[:1], offsets[:1])
        return Affine(gains, offsets) if len(gains) == 3 else None
    known = [constants[name] for name in node.input if name in constants]
    if len(known) != len(node.input) - 1 or not known:
        return None
    comes_first, value = node.input[0] not in constants, known[0]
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


def _constant(node: onnx.NodeProto, constants: dict[str, np.ndarray]) -> np.ndarray | None:
    if node.op_type == "Constant" and node.attribute:
        value = onnx.helper.get_attribute_value(node.attribute[0])
        if isinstance(value, onnx.TensorProto):
            return _few(value)
        values = np.ravel(value)
        return values.astype(float) if values.dtype.kind in "fi" and len(values) in (1, 3) else None
    if not node.input or (first := constants.get(node.input[0])) is None:
        return None
    if node.op_type in _RESHAPING:
        return first
    if node.op_type == "Reciprocal":
        return 1 / first
    operation = {"Mul": np.multiply, "Div": np.divide}.get(node.op_type)
    second = constants.get(node.input[-1])
    return operation(first, second) if operation and second is not None else None


def _few(tensor: onnx.TensorProto) -> np.ndarray | None:
    if np.prod(tensor.dims) not in (1, 3) or tensor.data_type == onnx.TensorProto.STRING:
        return None
    try:
        return values_of(tensor).astype(float).ravel()
    except (ValueError, TypeError, KeyError):  # onnxruntime explains a damaged weight later.
        return None
