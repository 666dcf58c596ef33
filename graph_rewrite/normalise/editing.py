"""What the passes share: walking nested graphs, looking tensors up, and tidying after an edit."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

from boxforge.graph.io.weights import values_of
from boxforge.models import copy_of

STANDARD = "", "ai.onnx"
#: What exporters leave between a stored constant and its reader.
_FOLDED = {"Constant", "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "QuantizeLinear"}


def is_op(node: onnx.NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in STANDARD


def label(node: onnx.NodeProto) -> str:
    """The node as a message names it."""
    return f"{node.op_type} node {node.name or next(iter(node.output), '')}"


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def function_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return nested_nodes(node for function in model.functions for node in function.node)


def nested_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(inner for node in nested_nodes(graph.node) for inner in subgraphs(node))]


def inferred_graph(model: onnx.ModelProto) -> onnx.GraphProto:
    """With types and shapes. Hand-edited files often lack an import, which inference demands."""
    domains = {node.domain for node in nested_nodes(model.graph.node)} - set(STANDARD)
    if missing := domains - {one.domain for one in model.opset_import}:
        model = copy_of(model)
        model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in missing)
    return onnx.shape_inference.infer_shapes(model, data_prop=True).graph


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and every name that its subgraphs read or return."""
    for one in nested_nodes([node]):
        yield from filter(None, one.input)
        yield from (output.name for graph in subgraphs(one) for output in graph.output)


def rename(nodes: Iterable[onnx.NodeProto], names: dict[str, str]) -> None:
    for node in nested_nodes(nodes):
        for slots in (node.input, node.output):
            slots[:] = [names.get(name, name) for name in slots]


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    fresh = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.MergeFrom(fresh)


def prune(graph: onnx.GraphProto) -> None:
    """Drops what leads to no output. A weight that is listed as an input leaves that list too."""
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            for inner in subgraphs(node):
                prune(inner)
            kept.append(node)
            needed.update(reads(node), node.output)
    set_nodes(graph, kept[::-1])
    unused = {tensor.name for tensor in graph.initializer} - needed
    unused |= {info.name for info in graph.value_info} - needed - {one.name for one in graph.input}
    listed: Any
    for listed in (graph.initializer, graph.input, graph.value_info):
        for index in reversed(range(len(listed))):
            if listed[index].name in unused:
                del listed[index]


class Names:
    """Hands out names that no tensor or node of a graph has, at any depth."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._taken: set[str] = set()
        for one in nested_graphs(graph):
            named: list[Any] = [*one.input, *one.initializer, *one.node]
            self._taken.update(item.name for item in named)
            self._taken.update(name for node in one.node for name in node.output)

    def fresh(self, stem: str) -> str:
        numbered = (f"{stem}_{number}" for number in itertools.count(1))
        name = next(one for one in itertools.chain([stem], numbered) if one not in self._taken)
        self._taken.add(name)
        return name

    def prefix(self, stem: str) -> str:
        """A start that no name has."""
        while any(name.startswith(stem) for name in self._taken):
            stem += "_"
        self._taken.add(stem + "0")
        return stem


class Scope:
    """The tensors that a graph can see, as they were when the scope was made."""

    def __init__(self, graph: onnx.GraphProto, opset: int, outer: Scope | None = None) -> None:
        self.opset, self._outer = opset, outer
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._outputs = {output.name for output in graph.output}
        self._readers = defaultdict(list)
        for node in graph.node:
            for name in reads(node):
                self._readers[name].append(node)

    def maker(self, name: str) -> onnx.NodeProto | None:
        return self._makers.get(name) or (self._outer.maker(name) if self._outer else None)

    def only_reader(self, name: str) -> onnx.NodeProto | None:
        readers = self._readers[name]
        return readers[0] if len(readers) == 1 and name not in self._outputs else None

    def constant(self, name: str) -> np.ndarray | None:
        if name in self._weights:
            return values_of(self._weights[name])
        if name not in self._makers:
            return self._outer.constant(name) if self._outer else None
        node = self._makers[name]
        if not is_op(node, *_FOLDED):
            return None
        feeds = {one: self.constant(one) for one in node.input if one}
        if any(value is None for value in feeds.values()):
            return None
        from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

        outputs = [onnx.ValueInfoProto(name=name)]
        graph = onnx.GraphProto(node=[node], output=outputs)
        # The evaluator has QuantizeLinear only from opset 19, which reads the older forms too.
        opset = max(self.opset, 19) if node.op_type == "QuantizeLinear" else self.opset
        evaluator: Any = ReferenceEvaluator(graph, opsets={node.domain: opset})
        return np.asarray(evaluator.run(None, feeds)[0])
