"""A model as rules see it: its chains, constants, types and shapes."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from boxforge.errors import InputError
from boxforge.graph.extract import needed_nodes, part_of, unused_prefix
from boxforge.graph.io.weights import values_of
from boxforge.graph_rewrite.normalise.editing import STANDARD, is_op, reads
from boxforge.models import ImageInput, open_session, run_on, sample_feeds
from boxforge.ops.chains import Node, Operand
from boxforge.ops.inference import tensors_of
from boxforge.ops.nodes import standard_opset

COMMUTATIVE = frozenset({"Add", "And", "Equal", "Max", "Mean", "Min", "Mul", "Or", "Sum", "Xor"})
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_LARGEST = float(np.finfo(np.float32).max)
_OMITTED: dict[str, dict[str, Any]] = {
    "Clip": {"min": -_LARGEST, "max": _LARGEST},
    "DequantizeLinear": {"x_zero_point": 0},
    "QuantizeLinear": {"y_zero_point": 0},
}

#: The positions of its nodes.
Chain = tuple[int, ...]


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.nodes, self.opset = model, list(model.graph.node), standard_opset(model)
        self.outputs = {one.name for one in model.graph.output}
        self.stored = {one.name: one for one in model.graph.initializer}
        self.constants = set(self.stored)
        self.makers: dict[str, int] = {}
        self.readers: dict[str, list[int]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for name in (read := dict.fromkeys(reads(node))):
                self.readers[name].append(position)
            self.makers.update(dict.fromkeys(filter(None, node.output), position))
            is_fixed = node.domain in STANDARD and not node.op_type.startswith(_RANDOM)
            if is_fixed and self.constants.issuperset(read):
                self.constants.update(node.output)
        self._values: dict[str, np.ndarray | None] = {}

    def chains(self, types: Sequence[str]) -> list[Chain]:
        """Whatever else reads their inner tensors."""
        found = [
            (position,)
            for position, node in enumerate(self.nodes)
            if is_op(node, *types[0].split("|")) and node.output[0] not in self.constants
        ]
        chains: list[Chain] = list(found)
        for kind in types[1:]:
            chains = [
                (*chain, reader)
                for chain in chains
                for reader in self.readers[self.nodes[chain[-1]].output[0]]
                if is_op(self.nodes[reader], *kind.split("|"))
            ]
        return chains

    def operand(self, name: str) -> Operand:
        known = self._declared.get(name, Operand(name, None, None))
        if known.dtype and known.shape is not None:
            return known
        if (value := self.constant(name)) is not None:
            return Operand(name, value.dtype.name, value.shape)
        if (sizes := self.measured.get(name)) is not None:
            return Operand(name, known.dtype, (None,) * len(sizes))
        return known

    def constant(self, name: str) -> np.ndarray | None:
        if name not in self.constants:
            return None
        if name not in self._values:
            self._values[name] = self._computed(name)
        return self._values[name]

    def view(self, position: int, through: str | None, on_view: Callable[[int], object]) -> Node:
        """`through` is the chain's tensor. `on_view` is told of each node that a rule looks at."""
        node = self.nodes[position]
        on_view(position)
        names = list(node.input)
        if node.op_type in COMMUTATIVE:
            names.sort(key=lambda name: (name != through, name in self.constants))
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        formal = [one.name for one in schema.inputs]
        operands: dict[int | str, Operand] = {
            index: self.operand(name) for index, name in enumerate(names) if name
        }
        operands |= {key: operands[index] for index, key in enumerate(formal) if index in operands}
        defaults = {name: one.default_value for name, one in schema.attributes.items()}
        stored = defaults | {one.name: one for one in node.attribute}
        attributes = {name: _plain(one) for name, one in stored.items() if one.type}
        if node.op_type == "Clip":  # Its bounds were attributes until opset 11.
            formal = ["input", "min", "max"]

        def maker_of(name: str) -> Node | None:
            maker = self.makers.get(name)
            if maker is None or self.nodes[maker].domain not in STANDARD:
                return None
            return self.view(maker, None, on_view)

        attributes = _OMITTED.get(node.op_type, {}) | attributes
        return Node(node.op_type, attributes, operands, formal, self.constant, maker_of)

    @cached_property
    def measured(self) -> dict[str, tuple[int, ...]]:
        """The shapes in one run of the model, which also shows those that ONNX cannot infer."""
        names = [n for n, one in self._declared.items() if one.dtype and n not in self.constants]
        probe, prefix = part_of(self.model, names), unused_prefix(self.model.graph, "shape_of_")
        probe.graph.node.extend(helper.make_node("Shape", [n], [prefix + n]) for n in names)
        for output in probe.graph.output:
            output.name = prefix + output.name
        with contextlib.suppress(InputError):
            feeds = sample_feeds(self.model, ImageInput.find(self.model))
            shapes = run_on(open_session(probe, optimise=False), feeds)
            return {name: tuple(shapes[prefix + name].tolist()) for name in names}
        return {}

    @cached_property
    def _declared(self) -> dict[str, Operand]:
        return tensors_of(self.model)

    def _computed(self, name: str) -> np.ndarray | None:
        if name in self.stored:
            return values_of(self.stored[name])
        maker = self.nodes[self.makers[name]]
        if maker.op_type == "Constant" and maker.attribute[0].name == "value":
            return values_of(maker.attribute[0].t)
        nodes = needed_nodes(self.upstream([name], lambda one: False), [name])
        read = dict.fromkeys(one for node in nodes for one in reads(node))
        part = self.model_of(nodes, [], [name])
        part.graph.initializer.extend(self.stored[one] for one in read if one in self.stored)
        with contextlib.suppress(InputError):
            value = run_on(open_session(part, optimise=False), {})[name]
            return value if isinstance(value, np.ndarray) else None
        return None

    def upstream(self, names: Sequence[str], stop: Callable[[str], bool]) -> list[onnx.NodeProto]:
        """In order, the nodes that make `names` from the tensors at which to `stop`."""
        found, waiting = set[int](), list(names)
        while waiting:
            name = waiting.pop()
            if not stop(name) and name in self.makers and self.makers[name] not in found:
                found.add(self.makers[name])
                waiting += reads(self.nodes[self.makers[name]])
        return [self.nodes[position] for position in sorted(found)]

    def model_of(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[str],
    ) -> onnx.ModelProto:
        infos = [onnx.ValueInfoProto(name=name) for name in outputs]
        return onnx.ModelProto(
            ir_version=max(self.model.ir_version, 4),
            opset_import=[helper.make_opsetid("", self.opset)],
            graph=helper.make_graph(nodes, "chain", inputs, infos),
        )

    def others_reading(self, chain: Chain) -> Iterator[str]:
        """Why the chain's inner tensors cannot go."""
        for name in (one for position in chain[:-1] for one in self.nodes[position].output if one):
            if name in self.outputs:
                yield f"its inner tensor {name} is an output of the model"
            for other in (self.nodes[one] for one in self.readers[name] if one not in chain):
                label = other.name or other.output[0]
                yield f"its inner tensor {name} is also read by the {other.op_type} node {label}"


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return values_of(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
