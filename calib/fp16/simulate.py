"""Makes onnxruntime round as FP16 hardware would.

Its CPU provider computes chains of FP16 nodes in FP32 and drops the casts between them, which hides
every FP16 fault. Here each such node runs in FP32 and its result is cast to FP16 and back. TensorRT
fuses nodes and so rounds less often: this predicts the risk, not its exact output.
"""

from __future__ import annotations

import onnx

from boxforge.calib.typed_graph import FLOAT, HALF, NodeList, from_inputs, tensor_types
from boxforge.graph.io.weights import widen
from boxforge.models import copy_of
from boxforge.ops import USER_DOMAIN


def uses_fp16(model: onnx.ModelProto) -> bool:
    """Beyond taking an input in that type."""
    return bool(_half_tensors(model).difference(one.name for one in model.graph.input))


def precision_of(converted: onnx.ModelProto, original: onnx.ModelProto) -> str:
    """The precision whose errors part the two.

    FP16 tips a quantiser's input into the next step, so among quantisers it errs as INT8 does.
    """
    if _quantises(converted) and (uses_fp16(converted) or not _quantises(original)):
        return "int8"
    return "fp16" if uses_fp16(converted) else "fp32"


def _quantises(model: onnx.ModelProto) -> bool:
    data, quantisers = from_inputs(model), ("QuantizeLinear", "DynamicQuantizeLinear")
    return any(one.op_type in quantisers and one.input[0] in data for one in model.graph.node)


def _half_tensors(model: onnx.ModelProto) -> set[str]:
    return {name for name, dtype in tensor_types(model).items() if dtype == HALF}


def with_explicit_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each FP16 tensor is an FP32 one of the same name, holding FP16 values.

    Its inputs keep their types.
    """
    halves, result = _half_tensors(model), copy_of(model)
    graph, written = result.graph, NodeList(result.graph)
    for tensor in graph.initializer:
        if tensor.name in halves:
            widen(tensor)
    for info in (*graph.value_info, *graph.output):
        if info.name in halves:
            info.type.tensor_type.elem_type = FLOAT

    widened = {
        one.name: written.cast(one.name, written.fresh_name(f"{one.name}_widened"), FLOAT)
        for one in graph.input
        if one.name in halves
    }
    for node in graph.node:
        for index, name in enumerate(node.input):
            node.input[index] = widened.get(name, name)
            if node.domain == USER_DOMAIN and name in halves:  # So that its FP16 kernel runs.
                narrowed = written.fresh_name(f"{name}_narrowed")
                node.input[index] = written.cast(node.input[index], narrowed, HALF)
        written.nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves:
                exact = node.output[index] = written.fresh_name(f"{name}_exact")
                rounded = written.cast(exact, written.fresh_name(f"{name}_rounded"), HALF)
                written.cast(rounded, name, FLOAT)
    written.commit()
    return result
