"""Makes an FP16 model float32, so that its tail is probed, and its geometry run, in FP32."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import TensorProto, helper

from boxforge.graph.io.weights import widen
from boxforge.graph_rewrite.normalise import editing
from boxforge.graph_rewrite.normalise.editing import is_op
from boxforge.models import copy_of, fed_inputs

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "output_datatype", "precision", "stash_type"}


def widen_fp16(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """All float16 becomes float32, but for the model's inputs, which a Cast follows."""
    half_inputs = [one.name for one in fed_inputs(model) if one.type.tensor_type.elem_type == HALF]
    used_as_half = {
        name
        for node in model.graph.node
        if not _casts_to_float(node)
        for name in editing.reads(node)
    }
    if used_as_half.isdisjoint(half_inputs) and not any(_half_fields(model)):
        return model, []

    result = copy_of(model)
    for message, field in list(_half_fields(result)):
        if field == "data_type":
            widen(message)
        else:
            setattr(message, field, FLOAT)
    graph, names = result.graph, editing.Names(result.graph)
    read = {name for node in graph.node for name in editing.reads(node)}
    for name in filter(read.__contains__, half_inputs):
        wide_name = names.fresh(f"{name}_float32")
        editing.rename(graph.node, {name: wide_name})
        graph.node.insert(0, helper.make_node("Cast", [name], [wide_name], wide_name, to=FLOAT))
    _drop_idle_casts(graph, editing.inferred_graph(result), set())

    notes = ["The model's FP16 weights and arithmetic were widened to FP32."]
    return result, notes + [f"Input {name} is still float16." for name in half_inputs]


def _casts_to_float(node: onnx.NodeProto) -> bool:
    return is_op(node, "Cast") and editing.attributes_of(node).get("to") == FLOAT


def _half_fields(model: onnx.ModelProto) -> Iterator[tuple[Any, str]]:
    """Each message and field that says float16, but for the declarations of the inputs."""
    fed = {one.name for one in fed_inputs(model)}
    nodes = [*editing.nested_nodes(model.graph.node), *editing.function_nodes(model)]
    graphs = [model.graph, *(graph for node in nodes for graph in editing.subgraphs(node))]
    infos = [info for function in model.functions for info in function.value_info]
    tensors = []
    for graph in graphs:
        declared = (*graph.input, *graph.value_info, *graph.output)
        infos += [info for info in declared if graph is not graphs[0] or info.name not in fed]
        tensors += [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    for node in nodes:
        for attribute in node.attribute:
            tensors += [attribute.t, attribute.sparse_tensor.values, *attribute.tensors]
            names_type = attribute.name in _TYPE_ATTRIBUTES and node.domain in editing.STANDARD
            if names_type and attribute.i == HALF:
                yield attribute, "i"
    yield from ((tensor, "data_type") for tensor in tensors if tensor.data_type == HALF)
    for info in infos:
        kind: Any = info.type
        while (wrapper := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, wrapper).elem_type
        if kind.tensor_type.elem_type == HALF:
            yield kind.tensor_type, "elem_type"


def _drop_idle_casts(graph: onnx.GraphProto, typed: onnx.GraphProto, floats: set[str]) -> None:
    """`typed` is `graph` after inference, and `floats` are the outer graphs' float32 tensors."""
    infos = (*typed.input, *typed.value_info, *typed.output)
    floats = floats | {info.name for info in infos if info.type.tensor_type.elem_type == FLOAT}
    floats |= {tensor.name for tensor in graph.initializer if tensor.data_type == FLOAT}
    outputs = {output.name for output in graph.output}
    renamable = {name for node in graph.node for name in node.output} - outputs
    sources: dict[str, str] = {}
    promoted: dict[str, str] = {}
    kept = []
    for node, typed_node in zip(graph.node, typed.node, strict=True):
        for pair in zip(editing.subgraphs(node), editing.subgraphs(typed_node), strict=True):
            _drop_idle_casts(*pair, floats)
        if not (_casts_to_float(node) and node.input[0] in floats):
            kept.append(node)
            continue
        source, target = sources.get(node.input[0], node.input[0]), node.output[0]
        if target not in outputs:
            sources[target] = source
        elif source in renamable and source not in promoted:
            promoted[source] = target
        else:
            kept.append(helper.make_node("Identity", [source], [target], node.name))
    editing.rename(kept, sources)
    editing.rename(kept, promoted)
    editing.set_nodes(graph, kept)
    infos_left = [info for info in graph.value_info if info.name not in sources | promoted]
    graph.ClearField("value_info")
    graph.value_info.extend(infos_left)
