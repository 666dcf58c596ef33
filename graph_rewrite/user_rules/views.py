"""A model as rules see it: its chains, constants, types and shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from boxforge.errors import InputError
from boxforge.graph.constants import Constants
from boxforge.graph.edit import to_graph, to_proto
from boxforge.graph.extract import part_of
from boxforge.graph.io.weights import values_of
from boxforge.graph.op_kinds import op_set
from boxforge.graph.query import is_op, is_standard, label, producer, reads
from boxforge.graph.trials import shapes_in, with_shape_outputs
from boxforge.models import ImageInput, open_session, run_on, sample_feeds
from boxforge.ops.chains import Node, Operand
from boxforge.ops.inference import tensors_of
from boxforge.ops.nodes import standard_opset

COMMUTATIVE = op_set("Add And Equal Max Mean Min Mul Or Sum Xor")
_LARGEST = float(np.finfo(np.float32).max)
_OMITTED: dict[str, dict[str, Any]] = {
    "Clip": {"min": -_LARGEST, "max": _LARGEST},
    "DequantizeLinear": {"x_zero_point": 0},
    "QuantizeLinear": {"y_zero_point": 0},
}

Chain = tuple[gs.Node, ...]


class ModelView:
    """Rules name tensors, and get nodes as `ops.chains.Node`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.graph, self.opset = model, to_graph(model), standard_opset(model)
        self.tensors, self.constants = self.graph.tensors(), Constants(self.graph, model)

    def chains(self, types: Sequence[str]) -> list[Chain]:
        """Whatever else reads their inner tensors."""
        links = [[node for node in self.graph.nodes if is_op(node, *t.split("|"))] for t in types]
        chains: list[Chain] = [(n,) for n in links[0] if n.outputs[0] not in self.constants]
        for candidates in links[1:]:
            chains = [
                (*chain, node)
                for chain in chains
                for node in candidates
                if id(node) in map(id, chain[-1].outputs[0].outputs)
            ]
        return chains

    def others_reading(self, chain: Chain) -> Iterator[str]:
        """Why the chain's inner tensors cannot go."""
        own = set(map(id, chain))
        for tensor in (tensor for node in chain[:-1] for tensor in node.outputs):
            inner = f"its inner tensor {tensor.name}"
            if tensor in self.graph.outputs:
                yield f"{inner} is an output of the model"
            if not own.issuperset(map(id, tensor.outputs)):
                other = next(n for n in self.graph.nodes if id(n) not in own and tensor in reads(n))
                yield f"{inner} is also read by the {other.op} node {label(other)}"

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
        return self.constants.value(self.tensors[name]) if name in self.tensors else None

    def view(self, node: gs.Node, through: gs.Tensor | None, on_view: Callable[[int], Any]) -> Node:
        """`through` is the chain's tensor. `on_view` gets the id of each node that a rule sees."""
        on_view(id(node))
        inputs = list(node.inputs)
        if node.op in COMMUTATIVE:
            inputs.sort(key=lambda tensor: (tensor is not through, tensor in self.constants))
        schema = onnx.defs.get_schema(node.op, self.opset)
        formal = [parameter.name for parameter in schema.inputs]
        operands: dict[int | str, Operand] = {
            index: self.operand(tensor.name) for index, tensor in enumerate(inputs) if tensor.name
        }
        operands |= {key: operands[index] for index, key in enumerate(formal) if index in operands}
        stored = {name: field.default_value for name, field in schema.attributes.items()}
        stored |= {field.name: field for field in to_proto(node).attribute}
        attributes = {name: _plain(field) for name, field in stored.items() if field.type}
        if node.op == "Clip":  # Its bounds were attributes until opset 11.
            formal = ["input", "min", "max"]

        def maker_of(name: str) -> Node | None:
            maker = producer(self.tensors[name])
            return self.view(maker, None, on_view) if maker and is_standard(maker) else None

        attributes = _OMITTED.get(node.op, {}) | attributes
        return Node(node.op, attributes, operands, formal, self.constant, maker_of)

    @cached_property
    def measured(self) -> dict[str, tuple[int, ...]]:
        """The shapes in one run of the model, which also shows those that ONNX cannot infer."""
        variables = (name for name, tensor in self.tensors.items() if tensor not in self.constants)
        names = [name for name in variables if name in self._declared]
        probe = part_of(self.model, names)
        del probe.graph.output[:]
        with contextlib.suppress(InputError):
            session = open_session(with_shape_outputs(probe, names), optimise=False)
            return shapes_in(run_on(session, sample_feeds(self.model, ImageInput.find(self.model))))
        return {}

    @cached_property
    def _declared(self) -> dict[str, Operand]:
        return tensors_of(self.model)


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return values_of(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
