"""Replaces other toolchains' NMS nodes, which onnxruntime cannot run, with our NMS op."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner

from boxforge.errors import InputError
from boxforge.graph_rewrite.normalise import editing, foreign_types
from boxforge.graph_rewrite.normalise.foreign_call import ForeignCall, Operand
from boxforge.graph_rewrite.normalise.foreign_nodes import LOWERINGS
from boxforge.models import copy_of
from boxforge.ops import DOMAIN
from boxforge.ops.builder import Builder, Value
from boxforge.ops.nodes import MIN_OPSET, install_function, standard_opset, with_min_opset

#: ONNX's tools pass over an unknown node only outside the standard domain.
_WAITING_DOMAIN = "trt.plugins"


def lower_foreign_nms(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """Each becomes one BoxforgeNMS node between standard nodes, with the outputs that it had."""
    if hidden := _foreign(model, editing.function_nodes(model)):
        raise InputError(f"cannot replace {editing.label(hidden[0])}: it is inside a function")
    if not _foreign(model, editing.nested_nodes(model.graph.node)):
        return model, []

    result, domains = copy_of(model), set()
    for node in _foreign(result, editing.nested_nodes(result.graph.node)):
        node.domain = _WAITING_DOMAIN if node.domain in editing.STANDARD else node.domain
        domains.add(node.domain)
    missing = domains - {one.domain for one in result.opset_import}
    result.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(missing))
    if result.functions and standard_opset(result) < MIN_OPSET:
        result = inliner.inline_local_functions(result)  # The version converter drops functions.
    result, notes = with_min_opset(result), []
    # One at a time, as the shapes ahead of one may come from another.
    while waiting := _foreign(result, editing.nested_nodes(result.graph.node)):
        name = editing.label(waiting[0])
        try:
            departures = _lower(result, waiting[0])
        except InputError as error:
            raise InputError(f"cannot replace {name}: {error}") from None
        notes.append(f"{name} was replaced by the NMS op.")
        notes += [f"A departure from {name}: {clause}." for clause in departures]

    nodes = (*editing.nested_nodes(result.graph.node), *editing.function_nodes(result))
    unused = domains - {node.domain for node in nodes}
    imports = [one for one in result.opset_import if one.domain not in unused]
    result.ClearField("opset_import")
    result.opset_import.extend(imports)
    return result, notes


def _foreign(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    defined = {(function.domain, function.name) for function in model.functions}
    return [
        node
        for node in nodes
        if node.op_type in LOWERINGS
        and (node.domain, node.op_type) not in defined
        # Others use this plain name too, with other inputs.
        and (node.op_type != "NMSRotated" or node.domain == "mmdeploy")
    ]


def _lower(model: onnx.ModelProto, node: onnx.NodeProto) -> list[str]:
    version = editing.attributes_of(node).get("plugin_version", b"1")
    if version not in (b"1", 1):
        raise InputError("its plugin_version is not 1")
    inputs = [name for name in node.input if name]
    if len(inputs) < 2:
        raise InputError("it needs boxes and scores")
    graph, position = next(
        (graph, position)
        for graph in editing.nested_graphs(model.graph)
        for position, one in enumerate(graph.node)
        if one is node
    )
    types, names = foreign_types.visible_types(model, graph), editing.Names(model.graph)
    g = Builder(standard_opset(model), names.prefix("lowered_nms_"))
    operands = []
    for name, shape in zip(inputs, foreign_types.input_shapes(model, inputs, types), strict=True):
        is_other = name in types and types[name].elem_type not in (0, TensorProto.FLOAT)
        value = Value(g, name)
        operands.append(Operand(value.cast(np.float32) if is_other else value, shape))
    call = ForeignCall(node, g, operands)

    renamed = {}
    for name, (value, dtype) in zip(node.output, LOWERINGS[node.op_type](call), strict=True):
        native = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        if name:
            wanted = foreign_types.expected_type(graph, name, types) or native
            renamed[(value if wanted == native else g.op("Cast", value, to=wanted)).name] = name
    editing.rename(g.nodes, renamed)
    op_node = next(one for one in g.nodes if one.domain == DOMAIN)
    op_node.name = names.fresh(op_node.name)
    install_function(model, op_node, call.op_shapes)
    editing.set_nodes(graph, [*graph.node[:position], *g.nodes, *graph.node[position + 1 :]])
    for info in call.op_outputs:
        info.name = renamed.get(info.name, info.name)
    _declare(model, graph, set(renamed.values()), call.op_outputs)
    return call.departures


def _declare(
    model: onnx.ModelProto, graph: onnx.GraphProto, made: set[str], infos: list[onnx.ValueInfoProto]
) -> None:
    """Exporters declare a foreign node's outputs by hand: often not at all, or wrongly."""
    outputs = [output for output in graph.output if output.name in made]
    declared = [onnx.TypeProto.FromString(one.type.SerializeToString()) for one in outputs]
    from_op = {info.name: info for info in infos}
    for output in outputs:
        output.CopyFrom(from_op.pop(output.name, onnx.ValueInfoProto(name=output.name)))
    kept = [info for info in graph.value_info if info.name not in made]
    graph.ClearField("value_info")
    graph.value_info.extend([*kept, *from_op.values()])
    types = foreign_types.visible_types(model, graph)
    for output, given in zip(outputs, declared, strict=True):
        found = types[output.name]
        said, real = foreign_types.sizes_of(given.tensor_type), foreign_types.sizes_of(found)
        fits = said is not None and (real is None or _agree(said, real))
        output.type.tensor_type.CopyFrom(found)
        if fits:
            output.type.tensor_type.shape.CopyFrom(given.tensor_type.shape)


def _agree(first: foreign_types.Sizes, second: foreign_types.Sizes) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b for a, b in pairs if a and b)
