"""What the precision passes share: every tensor's type, and casts made once."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from boxforge.graph.extract import prune
from boxforge.graph.protos import names_read
from boxforge.models import fed_inputs

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
MEASURING = ("Shape", "Size")


def tensor_types(model: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    infos = [*graph.input, *graph.value_info, *graph.output]
    types = {info.name: info.type.tensor_type.elem_type for info in infos}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def op_types(names: str) -> frozenset[str]:
    return frozenset(names.split())


def label_of(node: onnx.NodeProto) -> str:
    return node.name or node.output[0]


def from_inputs(model: onnx.ModelProto, sources: Iterable[str] | None = None) -> dict[str, None]:
    """In order, the tensors that depend on the values of `sources`, by default of the inputs."""
    data = dict.fromkeys((one.name for one in fed_inputs(model)) if sources is None else sources)
    for node in model.graph.node:
        if node.op_type not in MEASURING and any(name in data for name in names_read(node)):
            data.update(dict.fromkeys(filter(None, node.output)))
    return data


def constant_tensors(model: onnx.ModelProto) -> dict[str, TensorProto]:
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Constant" and node.attribute[0].name.startswith("value_float"):
            values = np.array(helper.get_attribute_value(node.attribute[0]), np.float32)
            constants[node.output[0]] = numpy_helper.from_array(values)
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return constants


class NodeList:
    """The nodes of a graph that is being written anew."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph = graph
        self._taken = {tensor.name for tensor in graph.initializer}
        self._taken.update(
            n for one in graph.node for n in (one.name, *names_read(one), *one.output)
        )

    def fresh_name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def cast(self, source: str, target: str, to: int) -> str:
        name = self.fresh_name(f"{target}_cast")
        self.nodes.append(helper.make_node("Cast", [source], [target], name=name, to=to))
        return target

    def commit(self) -> None:
        """Replaces the graph's nodes, and drops what no longer leads to an output."""
        prune(self._graph, self.nodes)
