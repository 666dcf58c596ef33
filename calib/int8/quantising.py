"""Writes symmetric INT8 into a graph, as the explicit Q/DQ pairs that TensorRT reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from boxforge.calib.int8.histogram import LEVELS
from boxforge.calib.int8.placement import Layer, quantised_inputs, with_shared_ranges
from boxforge.calib.typed_graph import NodeList, constant_tensors
from boxforge.graph.io.weights import values_of, weight_for
from boxforge.models import copy_of

#: The first in which Q/DQ take FP16. Before it, Casts would part them from their layers.
INT8_OPSET = 19


def to_int8(
    model: onnx.ModelProto, layers: Sequence[Layer], ranges: Mapping[str, float]
) -> onnx.ModelProto:
    """An FP32 model in which `layers` are INT8. `ranges` are the magnitudes that 127 stands for."""
    result, constants = copy_of(model), constant_tensors(model)
    read = {node: name for node, name in quantised_inputs(model, layers).items() if name in ranges}
    ranges = with_shared_ranges(model, {name: ranges[name] for name in read.values()})
    axes, written = {layer.output: layer.axis for layer in layers}, NodeList(result.graph)

    def constant(stem: str, values: np.ndarray) -> str:
        name = written.fresh_name(stem)
        result.graph.initializer.append(weight_for(result.graph, values, name))
        return name

    def pair(name: str, scale: np.ndarray, **axis: Any) -> str:
        zero = np.zeros(scale.shape, np.int8)
        coding = constant(f"{name}_scale", scale), constant(f"{name}_zero", zero)
        for op_type, suffix in ("QuantizeLinear", "int8"), ("DequantizeLinear", "restored"):
            made = written.fresh_name(f"{name}_{suffix}")
            label = written.fresh_name(f"{made}_node")
            written.nodes.append(helper.make_node(op_type, [name, *coding], [made], label, **axis))
            name = made
        return name

    restored: dict[str, str] = {}
    for node in result.graph.node:
        if source := read.get(node.output[0]):
            if source not in restored:
                restored[source] = pair(source, scale_for(np.array(ranges[source])))
            node.input[list(node.input).index(source)] = restored[source]
        if (axis := axes.get(node.output[0])) is not None:
            weights, scale = _on_the_grid(values_of(constants[node.input[1]]), axis)
            node.input[1] = pair(constant(f"{node.input[1]}_rounded", weights), scale, axis=axis)
        written.nodes.append(node)
    written.commit()
    return result


def scale_for(magnitude: np.ndarray) -> np.ndarray:
    """Rounded up to a positive FP16 value, so that lowering the graph changes no scale."""
    exact = np.where(magnitude > 0, magnitude, 1) / LEVELS
    half = exact.astype(np.float16)
    return np.where(half < exact, np.nextafter(half, np.float16(np.inf)), half).astype(np.float32)


def _on_the_grid(weights: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Rounded here, since rounding to FP16 first could tip a weight to the other integer."""
    others = tuple(one for one in range(weights.ndim) if one != axis)
    scale = scale_for(np.abs(weights).max(axis=others, keepdims=True))
    return np.rint(weights / scale) * scale, scale.reshape(-1)
