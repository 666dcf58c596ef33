"""Who makes and reads each tensor of a model, and which tensors are constants.

This reads the protobuf itself, so that a model with nothing to change is never copied.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from boxforge.errors import InputError
from boxforge.graph.io.weights import is_at_hand, values_of
from boxforge.models import open_session, run_session

#: What unsimplified exports put between a stored weight and its layer.
_PREPARING = frozenset({
    "Constant", "ConstantOfShape", "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze",
    "Transpose", "Concat", "Slice", "Pad", "Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Reciprocal",
})  # fmt: skip
_QUANTISED_TYPES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def op_of(node: onnx.NodeProto | None) -> str:
    """The standard operator's name, or nothing: another domain's Conv may mean anything."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The node's bodies, at any depth."""
    for attribute in node.attribute:
        if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
            for graph in (attribute.g, *attribute.graphs):
                yield graph
                for inner in graph.node:
                    yield from subgraphs(inner)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (name for inner in graph.node for name in inner.input if name)
        yield from (output.name for output in graph.output)


class Wiring:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.nodes = list(model.graph.node)
        self.outputs = {output.name for output in model.graph.output}
        fed = {one.name for one in model.graph.input}  # A caller may override such a weight.
        self.stored = {
            tensor.name: tensor
            for tensor in model.graph.initializer
            if tensor.name not in fed
            and is_at_hand(tensor)
            and tensor.data_type not in _QUANTISED_TYPES
        }
        self.constants = set(self.stored)
        self.position: dict[str, int] = {}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            reads = list(names_read(node))
            for name in reads:
                self.readers[name].append(node)
            self.position.update((name, position) for name in node.output if name)
            if op_of(node) in _PREPARING and self.constants.issuperset(reads):
                self.constants.update(node.output)
        self._computed: dict[str, np.ndarray | None] = {}

    def maker(self, name: str) -> onnx.NodeProto | None:
        return self.nodes[self.position[name]] if name in self.position else None

    def is_used(self, name: str) -> bool:
        return name in self.outputs or bool(self.readers[name])

    def is_private(self, name: str) -> bool:
        """Whether the tensor can go when its one reader does."""
        return name not in self.outputs and len(self.readers[name]) == 1

    def is_dequantised(self, name: str) -> bool:
        while (maker := self.maker(name)) is not None and op_of(maker) == "Identity":
            name = maker.input[0]
        return maker is not None and maker.op_type.endswith("DequantizeLinear")

    def feeds_quantiser(self, name: str) -> bool:
        return any(node.op_type.endswith("QuantizeLinear") for node in self.readers[name])

    def constant_sources(
        self, names: Iterable[str]
    ) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
        """The nodes, in order, and the initializers that these constants come from."""
        pending, seen = list(names), set()
        while pending:
            if (name := pending.pop()) in self.constants and name not in seen:
                seen.add(name)
                if (maker := self.maker(name)) is not None:
                    pending.extend(maker.input)
        positions = sorted(self.position[name] for name in seen if name in self.position)
        tensors = [self.stored[name] for name in sorted(seen) if name in self.stored]
        return [self.nodes[position] for position in positions], tensors

    def value(self, name: str) -> np.ndarray | None:
        """The constant's value, or None if it is not a float32 constant."""
        if name not in self.constants:
            return None
        while (maker := self.maker(name)) is not None and op_of(maker) == "Identity":
            name = maker.input[0]
        value: np.ndarray | None
        if maker is None:
            value = values_of(self.stored[name])
        elif op_of(maker) == "Constant" and maker.attribute[0].name == "value":
            value = values_of(maker.attribute[0].t)
        else:
            if name not in self._computed:
                self._computed[name] = self._compute(name)
            value = self._computed[name]
        return value if isinstance(value, np.ndarray) and value.dtype == np.float32 else None

    def _compute(self, name: str) -> np.ndarray | None:
        nodes, tensors = self.constant_sources([name])
        model = self.empty_model()
        model.graph.node.extend(nodes)
        model.graph.initializer.extend(tensors)
        model.graph.output.add(name=name)
        try:
            return run_session(open_session(model, optimise=False), {})[name]
        except InputError:
            return None

    def empty_model(self) -> onnx.ModelProto:
        """One in which standard nodes mean what they do here."""
        opsets = [one for one in self.model.opset_import if one.domain in ("", "ai.onnx")]
        graph = onnx.GraphProto(name="part")
        return onnx.ModelProto(ir_version=self.model.ir_version, opset_import=opsets, graph=graph)

    def new_name(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted

    @cached_property
    def _taken(self) -> set[str]:
        taken: set[str] = set()
        for graph in (self.model.graph, *(one for node in self.nodes for one in subgraphs(node))):
            taken.update(name for node in graph.node for name in node.output)
            taken.update(one.name for one in graph.initializer)
            taken.update(one.values.name for one in graph.sparse_initializer)
            taken.update(one.name for one in (*graph.input, *graph.value_info))
        return taken
