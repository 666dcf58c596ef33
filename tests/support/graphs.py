"""Edits of a stored graph, for making test models."""

from collections.abc import Iterable, Mapping

import onnx

from boxforge.graph.extract import needed_nodes
from boxforge.graph.protos import names_read


def prune(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto] | None = None) -> None:
    """Drops what leads to no output. `nodes`, if given, replace the graph's own."""
    needed = {output.name for output in graph.output}
    kept = needed_nodes(graph.node if nodes is None else nodes, needed)
    made = {name for node in kept for name in node.output} - needed
    needed.update(name for node in kept for name in names_read(node))
    fresh = onnx.GraphProto(
        node=kept,
        initializer=[tensor for tensor in graph.initializer if tensor.name in needed],
        value_info=[info for info in graph.value_info if info.name in made],
    )
    for field in ("node", "initializer", "value_info"):
        graph.ClearField(field)
    graph.MergeFrom(fresh)


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Renames tensors, in subgraphs too."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        info.name = names.get(info.name, info.name)
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename(attribute.g, names)
