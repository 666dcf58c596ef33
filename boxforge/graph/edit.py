"""Takes a model to a graph-surgeon graph and back, with what the round trip alone would lose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from onnx_graphsurgeon.importers.onnx_importer import OnnxImporter
from onnx_graphsurgeon.logger import G_LOGGER

from boxforge.graph import protos
from boxforge.graph.query import graphs_in, walk

#: The attribute under which a node carries what graph-surgeon has no place for.
_CARRIED = "boxforge.carried"
_SINGLE = {AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.STRING}
_SINGLE |= {AttributeProto.TENSOR, AttributeProto.GRAPH}
#: From this one on, a weight need not be listed as an input.
_LEAST_IR_VERSION = 4


def to_graph(model: onnx.ModelProto) -> gs.Graph:
    """Its nodes keep their order, and its weights stay in `model`: see `constants.Constants`.

    Functions are not imported, and weights that are listed as inputs no longer are.
    """
    with G_LOGGER.suppress():
        graph = OnnxImporter.import_graph(
            model.graph,
            opset=OnnxImporter.get_opset(model),
            import_domains=list(model.opset_import),
        )
    _carry(graph.nodes, model.graph.node)
    return graph


def to_model(graph: gs.Graph, like: onnx.ModelProto) -> onnx.ModelProto:
    """A new model of `graph`, with the opsets, functions and metadata of `like`."""
    kept = {field.name: value for field, value in like.ListFields() if field.name != "graph"}
    model = onnx.ModelProto(**kept)
    model.ir_version = max(like.ir_version, _LEAST_IR_VERSION)
    with G_LOGGER.suppress():
        model.graph.CopyFrom(OnnxExporter.export_graph(graph, do_type_check=False))
    for node in protos.walk(model.graph.node):
        if carried := [at for at, found in enumerate(node.attribute) if found.name == _CARRIED]:
            node.MergeFromString(node.attribute.pop(carried[0]).s)
    _hoist_outer_weights(model.graph, like.graph)
    declared = {info.name: info for info in (*like.graph.input, *like.graph.output)}
    for info in (*model.graph.input, *model.graph.output):
        if info.name in declared and info == _after_a_round_trip(declared[info.name]):
            info.CopyFrom(declared[info.name])
    return model


def submodel(
    nodes: Iterable[gs.Node],
    inputs: Sequence[gs.Tensor],
    outputs: Sequence[gs.Tensor],
    like: onnx.ModelProto,
) -> onnx.ModelProto:
    """A model of some nodes of a graph, which stays as it is. They must be in order."""
    return to_model(gs.Graph(list(nodes), inputs, outputs, name="part"), like)


def import_nodes(graph: gs.Graph, nodes: Sequence[onnx.NodeProto]) -> list[gs.Node]:
    """A `Builder`'s nodes, linked to the graph's tensors by name. The caller gives them a place."""
    tensors = graph.tensors()
    imported = [
        OnnxImporter.import_node(node, {}, tensors, graph.opset, graph.import_domains)
        for node in nodes
    ]
    _carry(imported, nodes)
    return imported


def replace_nodes(graph: gs.Graph, old: Sequence[gs.Node], new: Sequence[gs.Node]) -> None:
    """`new` take the place of the last of `old`. `cleanup` drops what only those needed."""
    gone = set(map(id, old))
    last = max(at for at, node in enumerate(graph.nodes) if id(node) in gone)
    before = [node for node in graph.nodes[:last] if id(node) not in gone]
    graph.nodes = [*before, *new, *graph.nodes[last + 1 :]]
    for node in old:
        node.inputs.clear()
        node.outputs.clear()


class Names:
    """Hands out names that no tensor or node of a graph has, at any depth."""

    def __init__(self, graph: gs.Graph) -> None:
        self._taken = {name for inner in graphs_in(graph) for name in inner.tensors()}
        self._taken.update(node.name for node in walk(graph.nodes))

    def fresh(self, stem: str) -> str:
        while stem in self._taken:
            stem += "_"
        self._taken.add(stem)
        return stem

    def prefix(self, stem: str) -> str:
        """A start that no name has, for a `Builder`."""
        while any(name.startswith(stem) for name in self._taken):
            stem += "_"
        self._taken.add(stem + "0")
        return stem


def _carry(nodes: Iterable[gs.Node], stored: Iterable[onnx.NodeProto]) -> None:
    for node, proto in zip(walk(nodes), protos.walk(stored), strict=True):
        odd = [found for found in proto.attribute if not _is_imported(found)]
        if odd or proto.overload:
            for attribute in odd:
                node.attrs.pop(attribute.name, None)
            rest = onnx.NodeProto(attribute=odd, overload=proto.overload or None)
            node.attrs[_CARRIED] = rest.SerializeToString()


def _is_imported(attribute: AttributeProto) -> bool:
    """An empty list would lose its type."""
    return attribute.type in _SINGLE or bool(
        attribute.floats or attribute.ints or attribute.strings
    )


def _hoist_outer_weights(graph: onnx.GraphProto, before: onnx.GraphProto) -> None:
    """graph-surgeon writes a weight, or an outer tensor's type, into each body that reads it."""
    here = {tensor.name for tensor in graph.initializer}
    outer = here | {tensor.name for tensor in before.initializer}
    for body in _bodies(graph):
        for tensor in [tensor for tensor in body.initializer if tensor.name in outer]:
            if tensor.name not in here:
                graph.initializer.append(tensor)
                here.add(tensor.name)
            body.initializer.remove(tensor)
        made = {name for node in body.node for name in node.output}
        for info in [info for info in body.value_info if info.name not in made]:
            body.value_info.remove(info)


def _bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    return (body for node in protos.walk(graph.node) for body in protos.bodies(node))


def _after_a_round_trip(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    return OnnxExporter.export_value_info_proto(OnnxImporter.import_tensor(info), False)
