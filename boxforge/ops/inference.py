"""The types and shapes of a model's tensors: reading them, and recording those of an op."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

from boxforge.onnx_files.interface import declared_shape
from boxforge.ops.chains import Operand
from boxforge.ops.schema import Shape


def tensor_info(name: str, dtype: Any, shape: Shape | None) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nested(attribute.g.node)


def tensors_of(model: onnx.ModelProto) -> dict[str, Operand]:
    """The types and shapes that ONNX can infer. It is quick, as the weights are not copied."""
    graph = model.graph
    small = [one for one in graph.initializer if np.prod(one.dims) <= 64]
    weights = [
        helper.make_tensor_value_info(n.name, n.data_type, n.dims) for n in graph.initializer
    ]
    listed = {one.name for one in graph.input} | {one.name for one in small}
    inputs = [*graph.input, *(one for one in weights if one.name not in listed)]
    light = onnx.ModelProto(
        ir_version=max(model.ir_version, 4), opset_import=model.opset_import,
        functions=model.functions,
        graph=helper.make_graph(graph.node, "light", inputs, graph.output, small),
    )  # fmt: skip
    light.graph.value_info.extend(graph.value_info)
    missing = {node.domain for node in nested(graph.node)} - {n.domain for n in light.opset_import}
    light.opset_import.extend(helper.make_opsetid(domain, 1) for domain in missing if domain)
    inferred = onnx.shape_inference.infer_shapes(light, data_prop=True).graph
    known = {}
    for info in (*inferred.value_info, *inferred.output, *inferred.input, *weights):
        if (kind := info.type.tensor_type).elem_type:
            shape = tuple(declared_shape(info)) if kind.HasField("shape") else None
            dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
            known[info.name] = Operand(info.name, dtype, shape)
    return known


def describe(graph: onnx.GraphProto, infos: Iterable[onnx.ValueInfoProto]) -> None:
    """Records these types and shapes. An output of the graph keeps the shape that it declares."""
    outputs, inner = ({one.name: one for one in part} for part in (graph.output, graph.value_info))
    for info in infos:
        if info.name in outputs and outputs[info.name].type.tensor_type.HasField("shape"):
            continue
        own = outputs.get(info.name) or inner.get(info.name) or graph.value_info.add(name=info.name)
        own.type.CopyFrom(info.type)
        for dim in own.type.tensor_type.shape.dim:
            if "unk__" in dim.dim_param:  # Inference makes these up anew each time.
                dim.Clear()
