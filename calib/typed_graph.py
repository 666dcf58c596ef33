"""What the precision passes share: every tensor's type, and casts made once."""

from __future__ import annotations

import onnx
from onnx import TensorProto, helper

from boxforge.subgraphs import prune

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16


def tensor_types(model: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    infos = [*graph.input, *graph.value_info, *graph.output]
    types = {info.name: info.type.tensor_type.elem_type for info in infos}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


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
        prune(self._graph, self.nodes)
