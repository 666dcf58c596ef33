"""Which node makes and reads which tensor. A Loop or If reads all that its body reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import onnx
from onnx import helper, inliner

from boxforge.graph.io.weights import values_of
from boxforge.graph.op_kinds import MEASURING
from boxforge.models import fed_inputs
from boxforge.ops import DOMAIN

TURNING = frozenset({"Sin", "Cos"})


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [one.g for one in node.attribute if one.type == onnx.AttributeProto.GRAPH]


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from nested(body.node)


def reads(node: onnx.NodeProto) -> list[str]:
    names = [name for name in node.input if name]
    for body in bodies(node):
        own = {one.name for one in body.input} | {one.name for one in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in reads(inner)]
        names += [name for name in used + [one.name for one in body.output] if name not in own]
    return names


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or node.output[0]!r}"


def constants(graph: onnx.GraphProto) -> Iterator[np.ndarray]:
    """All that a graph and its bodies store."""
    yield from map(values_of, graph.initializer)
    for node in graph.node:
        if node.op_type in ("Constant", "ConstantOfShape"):
            for value in map(helper.get_attribute_value, node.attribute):
                is_tensor = isinstance(value, onnx.TensorProto)
                yield values_of(value) if is_tensor else np.asarray(value)
        for body in bodies(node):
            yield from constants(body)


def with_turns_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, unless an exporter has put a Sin or Cos into a function."""
    theirs = [one for one in model.functions if one.domain != DOMAIN]
    if not any(node.op_type in TURNING for one in theirs for node in nested(one.node)):
        return model
    return inliner.inline_selected_functions(model, [(one.domain, one.name) for one in theirs])


class Wiring:
    """Nodes go by their position in the graph, which ONNX requires to be sorted."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.nodes = list(model.graph.node)
        self.reads = [reads(node) for node in self.nodes]
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.maker = {
            name: at for at, node in enumerate(self.nodes) for name in node.output if name
        }
        #: The tensors that depend on the values of the inputs, and not only on their shapes.
        self.varying = {one.name for one in fed_inputs(model)}
        #: For each node, those among its inputs.
        self.operands: list[list[str]] = []
        for node, names in zip(self.nodes, self.reads, strict=True):
            names = [] if node.op_type in MEASURING else names
            self.operands.append([name for name in dict.fromkeys(names) if name in self.varying])
            if self.operands[-1]:
                self.varying.update(filter(None, node.output))

    def ancestors(self, names: Iterable[str], stop: Collection[str] = ()) -> list[int]:
        found: set[int] = set()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            at = self.maker.get(name)
            if at is not None and at not in found and name not in stop:
                found.add(at)
                waiting += self.reads[at]
        return sorted(found)

    def freed_by(self, results: Collection[str], sources: Iterable[str]) -> set[int]:
        """The nodes that nothing needs once `results` are computed straight from `sources`."""
        region = self.ancestors(results)
        inside = set(region)
        wanted = [one.name for one in self.model.graph.output] + list(sources)
        needed = set(self.ancestors(one.name for one in self.model.graph.output))
        wanted += [name for at in needed - inside for name in self.reads[at]]
        return inside.difference(self.ancestors(wanted, stop=results))

    def extract(
        self, positions: Sequence[int], inputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        """A model of these nodes, as yet without outputs."""
        used = dict.fromkeys(name for at in positions for name in self.reads[at])
        stored = [self.stored[name] for name in used if name in self.stored]
        graph = helper.make_graph([self.nodes[at] for at in positions], "part", inputs, [], stored)
        fed = {one.name for one in inputs}
        for node in graph.node:
            node.output[:] = [f"{name}/unused" if name in fed else name for name in node.output]
        return helper.make_model(
            graph,
            opset_imports=self.model.opset_import,
            ir_version=max(self.model.ir_version, 4),
            functions=self.model.functions,
        )
