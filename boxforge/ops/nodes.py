"""An op in an ONNX file: its node, and the function that lets any runtime run it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, version_converter

from boxforge.errors import InputError, first_line
from boxforge.models import copy_of, declared_shape
from boxforge.ops import OPS
from boxforge.ops.builder import Builder, Value
from boxforge.ops.schema import DOMAIN, Op, Shape, Values

MIN_OPSET = 13
#: The first IR version with model-local functions.
MIN_IR_VERSION = 8
#: The first in which nodes of one op can have different functions.
_OVERLOAD_IR_VERSION = 10


def make_node(
    op: Op, values: Values, inputs: Sequence[str], outputs: Sequence[str]
) -> onnx.NodeProto:
    attributes = op.node_attributes(values)
    return helper.make_node(op.name, inputs, outputs, name=op.name, domain=op.domain, **attributes)


def read_node(op: Op, node: onnx.NodeProto) -> dict[str, Any]:
    """The checked attributes of a stored node."""
    stored = {one.name: helper.get_attribute_value(one) for one in node.attribute}
    values = {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in stored.items()
    }
    values.pop("plugin_namespace", None)
    version = values.pop("plugin_version", "1")
    if version != str(op.version):
        raise InputError(f"the model holds {op.name} version {version}: it needs a newer boxforge")
    return op.check_attributes(values)


def make_function(
    op: Op, values: Values, shapes: Sequence[Shape], opset: int
) -> onnx.FunctionProto:
    if op.body is None:
        raise InputError(f"{op.name} cannot be part of a model")
    # Parsers before TensorRT 10.8 can confuse a function's names with the outer graph's.
    prefix = f"{op.name}_body_"
    builder = Builder(opset, prefix)
    inputs = [Value(builder, prefix + slot.name) for slot in op.input_slots(values)]
    outputs = op.body(builder, values, inputs, shapes)
    return helper.make_function(
        DOMAIN,
        op.name,
        [value.name for value in inputs],
        [value.name for value in outputs],
        builder.nodes,
        [helper.make_opsetid("", opset)],
        attributes=[*(attribute.name for attribute in op.attributes), *op.plugin_key()],
        doc_string=op.doc,
    )


def output_infos(op: Op, values: Values, shapes: Sequence[Shape]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            slot.name, helper.np_dtype_to_tensor_dtype(np.dtype(slot.dtype)), shape
        )
        for slot, shape in zip(
            op.output_slots(values), op.output_shapes(values, shapes), strict=True
        )
    ]


def install_function(model: onnx.ModelProto, node: onnx.NodeProto, shapes: Sequence[Shape]) -> None:
    """Makes `node`, one of our ops in `model`, runnable without a plugin."""
    op = OPS[node.op_type]
    function = make_function(op, read_node(op, node), shapes, standard_opset(model))
    variants = [one for one in model.functions if (one.domain, one.name) == (DOMAIN, op.name)]
    same = next((one for one in variants if one.node == function.node), None)
    if same is None:
        same = model.functions.add()
        same.CopyFrom(function)
        if variants:
            same.overload = f"variant_{len(variants)}"
    if same.overload:
        node.overload = same.overload
    if all(one.domain != DOMAIN for one in model.opset_import):
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    needed = _OVERLOAD_IR_VERSION if same.overload else MIN_IR_VERSION
    model.ir_version = max(model.ir_version, needed)


def without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose ops can only be plugins: before 10.7, TensorRT silently prefers a function."""
    stripped = copy_of(model)
    del stripped.functions[:]
    stripped.functions.extend(one for one in model.functions if one.domain != DOMAIN)
    return stripped


def standard_opset(model: onnx.ModelProto) -> int:
    versions = [one.version for one in model.opset_import if one.domain in ("", "ai.onnx")]
    if not versions:
        raise InputError("the model declares no ONNX opset")
    return max(versions)


def with_min_opset(model: onnx.ModelProto, least: int = MIN_OPSET) -> onnx.ModelProto:
    """A copy that can take a Builder's nodes and our functions, at opset `least` or later."""
    opset, result = standard_opset(model), copy_of(model)
    result.ir_version = max(model.ir_version, MIN_IR_VERSION)
    if opset >= least:
        return result
    try:
        result = without_functions(result)
        if result.functions:  # The converter would drop them.
            result = inliner.inline_local_functions(result)
        result = version_converter.convert_version(result, least)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise InputError(
            f"cannot raise the model from opset {opset} to {least}: {first_line(error)}"
        ) from None
    _install_functions_anew(result, model)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", least)])
    result.ir_version = max(result.ir_version, needed)
    del result.metadata_props[:]
    result.metadata_props.extend(model.metadata_props)
    return result


def _install_functions_anew(raised: onnx.ModelProto, earlier: onnx.ModelProto) -> None:
    """The converter cannot raise a function: it loses the references to attributes."""
    if not (ours := [node for node in raised.graph.node if node.domain == DOMAIN]):
        return
    graph = onnx.shape_inference.infer_shapes(earlier).graph
    infos = (*graph.input, *graph.value_info, *graph.output)
    known = {one.name: declared_shape(one) for one in infos}
    known.update((one.name, list(one.dims)) for one in graph.initializer)
    for node in ours:
        op = OPS[node.op_type]
        slots = zip(node.input, op.input_slots(read_node(op, node)), strict=True)
        node.ClearField("overload")
        install_function(raised, node, [known.get(n) or [None] * len(s.dims) for n, s in slots])
