"""Writes symmetric INT8 into a graph, as the explicit Q/DQ pairs that TensorRT reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge.calib.int8.histogram import LEVELS
from boxforge.calib.int8.placement import Layer, quantised_inputs, with_shared_ranges
from boxforge.graph.constants import LITERAL, Constants, new_weight
from boxforge.graph.edit import Names, to_graph, to_model

#: The first in which Q/DQ take FP16. Before it, Casts would part them from their layers.
INT8_OPSET = 19


def to_int8(
    model: onnx.ModelProto, layers: Sequence[Layer], ranges: Mapping[str, float]
) -> onnx.ModelProto:
    """An FP32 model in which `layers` are INT8. `ranges` are the magnitudes that 127 stands for."""
    if not layers:
        return model
    graph = to_graph(model)
    names, constants = Names(graph), Constants(graph, model, LITERAL)
    read = {node: name for node, name in quantised_inputs(graph, layers).items() if name in ranges}
    ranges = with_shared_ranges(graph, {name: ranges[name] for name in read.values()})
    axes = {layer.output: layer.axis for layer in layers}

    def weight(stem: str, values: np.ndarray) -> gs.Constant:
        return new_weight(names.fresh(stem), values, model)

    def pair(tensor: gs.Tensor, scale: np.ndarray, **axis: int) -> gs.Tensor:
        zero = np.zeros(scale.shape, np.int8)
        coding = weight(f"{tensor.name}_scale", scale), weight(f"{tensor.name}_zero", zero)
        for op, suffix in ("QuantizeLinear", "int8"), ("DequantizeLinear", "restored"):
            made = gs.Variable(names.fresh(f"{tensor.name}_{suffix}"))
            name = names.fresh(f"{made.name}_node")
            graph.nodes.append(gs.Node(op, name, axis, [tensor, *coding], [made]))
            tensor = made
        return tensor

    nodes, graph.nodes, restored = graph.nodes, [], dict[str, gs.Tensor]()
    for node in nodes:
        if source := read.get(node.outputs[0].name):
            index = [tensor.name for tensor in node.inputs].index(source)
            if source not in restored:
                restored[source] = pair(node.inputs[index], scale_for(np.array(ranges[source])))
            node.inputs[index] = restored[source]
        if (axis := axes.get(node.outputs[0].name)) is not None:
            kernel = constants.value(node.inputs[1])
            assert kernel is not None, "a layer without stored weights has an obstacle"
            rounded, scale = _on_the_grid(kernel, axis)
            stem = f"{node.inputs[1].name}_rounded"
            node.inputs[1] = pair(weight(stem, rounded), scale, axis=axis)
        graph.nodes.append(node)
    return to_model(graph.cleanup(), model)


def scale_for(magnitude: np.ndarray) -> np.ndarray:
    """Rounded up to a positive FP16 value, so that lowering the graph changes no scale."""
    exact = np.where(magnitude > 0, magnitude, 1) / LEVELS
    half = exact.astype(np.float16)
    return np.where(half < exact, np.nextafter(half, np.float16(np.inf)), half).astype(np.float32)


def _on_the_grid(weights: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Rounded here, since rounding to FP16 first could tip a weight to the other integer."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    scale = scale_for(np.abs(weights).max(axis=others, keepdims=True))
    return np.rint(weights / scale) * scale, scale.reshape(-1)
