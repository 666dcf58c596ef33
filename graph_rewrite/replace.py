"""Cuts a recognised tail off, and puts the op in its place."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, version_converter

from boxforge.errors import InputError, first_line
from boxforge.graph_rewrite.recognise import Recognition
from boxforge.models import copy_of, fed_inputs
from boxforge.ops import DECODE_NMS, nodes
from boxforge.ops.decode_nms import to_attributes
from boxforge.ops.nms_common import THRESHOLD_INPUTS
from boxforge.ops.schema import Shape
from boxforge.rules import NmsRules

_STANDARD_OUTPUTS = 4


class Interface(NamedTuple):
    """What the new model has beyond its image input and the four standard outputs."""

    #: The source indices and the overflow count.
    extra_outputs: bool = False
    threshold_inputs: bool = False


_PLAIN = Interface()


def replace_tail(
    model: onnx.ModelProto, found: Recognition, rules: NmsRules, interface: Interface = _PLAIN
) -> onnx.ModelProto:
    """A new model."""
    values = to_attributes(found.head.coding, rules)
    map_shapes = [_declared(shape, found) for shape in found.map_shapes]
    thresholds = []
    if interface.threshold_inputs:
        values["thresholds"], thresholds = "inputs", [one.name for one in THRESHOLD_INPUTS]
    shapes = map_shapes + [[1]] * len(thresholds)
    outputs = nodes.output_infos(DECODE_NMS, values, shapes)
    output_names = [output.name for output in outputs]

    result = _backbone(model, found, map_shapes, reserved={*output_names, *thresholds})
    maps = [output.name for output in result.graph.output]
    result.graph.value_info.extend(result.graph.output)
    del result.graph.output[:]
    result.graph.output.extend(outputs if interface.extra_outputs else outputs[:_STANDARD_OUTPUTS])
    result.graph.input.extend(
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in thresholds
    )
    result.graph.node.append(nodes.make_node(DECODE_NMS, values, maps + thresholds, output_names))
    nodes.install_function(result, result.graph.node[-1], shapes)
    return result


def _declared(shape: tuple[int, ...], found: Recognition) -> Shape:
    sized = not (found.image.is_dynamic(2) or found.image.is_dynamic(3))
    return [found.image.declared[0], shape[1], *(shape[2:] if sized else [None, None])]


def _backbone(
    model: onnx.ModelProto, found: Recognition, shapes: list[Shape], reserved: set[str]
) -> onnx.ModelProto:
    graph = gs.import_onnx(model)
    tensors = graph.tensors()
    graph.outputs = [
        tensors[name].to_variable(np.float32, list(shape))
        for name, shape in zip(found.head.maps, shapes, strict=True)
    ]
    graph.cleanup().toposort()
    for name in reserved.intersection(tensors):
        tensors[name].name = f"{name}_in_backbone"

    backbone = copy_of(model)
    backbone.graph.CopyFrom(gs.export_onnx(graph).graph)
    del backbone.graph.input[:]
    backbone.graph.input.extend(fed_inputs(model))
    backbone.ir_version = max(model.ir_version, nodes.MIN_IR_VERSION)
    opset = nodes.standard_opset(model)
    if opset >= nodes.MIN_OPSET:
        return backbone
    try:
        upgraded = version_converter.convert_version(backbone, nodes.MIN_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise InputError(
            f"cannot raise the model from opset {opset} to {nodes.MIN_OPSET}: {first_line(error)}"
        ) from None
    del upgraded.metadata_props[:]
    upgraded.metadata_props.extend(model.metadata_props)
    return upgraded
