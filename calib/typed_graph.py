"""What the precision passes share: every tensor's type, and casts made once."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16


def tensor_types(model: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    infos = [*graph.input, *graph.value_info, *graph.output]
    types = {info.name: info.type.tensor_type.elem_type for info in infos}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and every name that its subgraphs mention."""
    yield from node.input
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from names_read(inner)


class NodeList:
    """The nodes of a graph that is being written anew."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._graph = graph
        self._taken = {
            name for node in graph.node for name in (node.name, *node.input, *node.output)
        }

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
        needed = {output.name for output in self._graph.output}
        kept = []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                kept.append(node)
                needed.update(filter(None, names_read(node)))
        weights = [tensor for tensor in self._graph.initializer if tensor.name in needed]
        made = {name for node in kept for name in node.output}
        infos = [info for info in self._graph.value_info if info.name in made]
        fresh = onnx.GraphProto(node=kept[::-1], initializer=weights, value_info=infos)
        for field in ("node", "initializer", "value_info"):
            self._graph.ClearField(field)
        self._graph.MergeFrom(fresh)
