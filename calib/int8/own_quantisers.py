"""What TensorRT needs of the Q/DQ nodes that a model came with."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from boxforge.calib.typed_graph import FLOAT, constant_tensors, label_of
from boxforge.graph.extract import prune
from boxforge.graph.io.weights import values_of
from boxforge.models import copy_of


def float_biases(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """TensorRT cannot dequantise INT32: it wants a bias as floats, and rounds that itself."""
    constants, biases = constant_tensors(model), {}
    for node in model.graph.node:
        names = list(filter(None, node.input))
        if node.op_type != "DequantizeLinear" or not all(name in constants for name in names):
            continue
        stored = [constants[name] for name in names]
        if (stored[0].data_type, stored[1].data_type) != (TensorProto.INT32, FLOAT):
            continue
        values, scale = map(values_of, stored[:2])  # An INT32 zero point is 0.
        shape = [1] * values.ndim
        if scale.size > 1:
            shape[next((one.i for one in node.attribute if one.name == "axis"), 1)] = -1
        biases[node.output[0]] = np.asarray(values.astype(np.float32) * scale.reshape(shape))
    if not biases:
        return model, []
    result = copy_of(model)
    result.graph.initializer.extend(numpy_helper.from_array(one, n) for n, one in biases.items())
    prune(result.graph, [node for node in model.graph.node if node.output[0] not in biases])
    return result, [f"{len(biases)} INT32 biases are now floats of the same value, for TensorRT"]


def warnings_about_quantisers(model: onnx.ModelProto) -> list[str]:
    constants = constant_tensors(model)
    shifted = [
        node
        for node in model.graph.node
        if node.op_type in ("QuantizeLinear", "DequantizeLinear")
        for name in node.input[2:]
        if name in constants and values_of(constants[name]).any()
    ]
    return [
        f"TensorRT takes only symmetric Q/DQ, but {label_of(node)} has a zero point other than 0: "
        "quantise symmetrically, or give the float model and --precision int8"
        for node in shifted[:1]
    ]
