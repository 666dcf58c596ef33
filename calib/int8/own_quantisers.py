"""What TensorRT needs of the Q/DQ nodes that a model came with."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge.graph.constants import LITERAL, Constants
from boxforge.graph.edit import to_graph, to_model
from boxforge.graph.query import label, reads


def float_biases(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """TensorRT cannot dequantise INT32: it wants a bias as floats, and rounds that itself."""
    if all(node.op_type != "DequantizeLinear" for node in model.graph.node):
        return model, []
    graph, count = to_graph(model), 0
    constants = Constants(graph, model, LITERAL)
    for node in graph.nodes:
        if node.op != "DequantizeLinear" or not all(tensor in constants for tensor in reads(node)):
            continue
        steps, scale = map(constants.value, node.inputs[:2])  # An INT32 zero point is 0.
        if steps is None or scale is None or (steps.dtype, scale.dtype) != (np.int32, np.float32):
            continue
        shape = [1] * steps.ndim
        if scale.size > 1:
            shape[node.attrs.get("axis", 1)] = -1
        node.outputs.pop().to_constant(np.asarray(steps.astype(np.float32) * scale.reshape(shape)))
        count += 1
    if not count:
        return model, []
    note = f"{count} INT32 biases are now floats of the same value, for TensorRT"
    return to_model(graph.cleanup(), model), [note]


def warnings_about_quantisers(graph: gs.Graph, model: onnx.ModelProto) -> list[str]:
    constants = Constants(graph, model, LITERAL)
    for node in graph.nodes:
        is_quantiser = node.op in ("QuantizeLinear", "DequantizeLinear")
        zero = constants.value(node.inputs[2]) if is_quantiser and node.inputs[2:] else None
        if zero is not None and zero.any():
            return [
                f"TensorRT takes only symmetric Q/DQ, but {label(node)} has a zero point other "
                "than 0: quantise symmetrically, or give the float model and --precision int8"
            ]
    return []
