"""Refuses a head that is over the limits, from shapes that are inferred without running it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from boxforge._util.types import Arrays
from boxforge.graph.limits import (
    MOST_CHANNELS,
    MOST_VALUES,
    check_limit,
    check_values,
    least_values,
)
from boxforge.graph_rewrite.detector.tail import Tail
from boxforge.models import declared_shape, fed_inputs

Shapes = Mapping[str, Sequence[int | str | None]]
#: A larger constant is a weight, whose values decide no shape.
_LARGEST_SETTING = 64


def check_head_size(tail: Tail, shapes: Shapes) -> None:
    """A tensor that `shapes` lacks is let through."""
    outputs = [tensor.name for tensor in tail.graph.outputs]
    maps = {name: shapes[name] for name in tail.last_layers(outputs) if shapes.get(name)}
    for name, shape in maps.items():
        for layer in tail.tensors[name].inputs:
            channels = least_values(shape[1:2] if "Conv" in layer.op else shape[-1:])
            unit = "channels (classes and box values)"
            check_limit(f"the head's map {name}", channels, MOST_CHANNELS, unit)
    values, unit = sum(map(least_values, maps.values())), "values (batch x anchors x channels)"
    check_limit("the head", values, MOST_VALUES, unit, "export a smaller batch or size")
    for name in outputs:
        check_values(f"output {name}", shapes.get(name, ()))


def inferred_shapes(model: onnx.ModelProto, feeds: Arrays) -> Shapes:
    """As far as ONNX can tell without data propagation, which takes memory for each element."""
    bare = onnx.ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    graph, describe = bare.graph, helper.make_tensor_value_info
    graph.node.extend(model.graph.node)
    for info in fed_inputs(model):
        graph.input.append(
            describe(info.name, info.type.tensor_type.elem_type, feeds[info.name].shape)
        )
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) <= _LARGEST_SETTING:
            graph.initializer.append(tensor)
        else:
            graph.input.append(describe(tensor.name, tensor.data_type, tensor.dims))
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = onnx.shape_inference.infer_shapes(bare).graph
    return {info.name: declared_shape(info) for info in (*graph.input, *graph.value_info)}
