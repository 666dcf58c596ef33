"""Makes a model return the operands of chosen nodes, also from inside a Loop, Scan or If."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from boxforge.graph.op_kinds import MEASURING
from boxforge.graph_rewrite.overlaps.wiring import bodies, reads
from boxforge.models import copy_of

#: Two operands to lay side by side: tensors' names, or numbers.
Operands = tuple[str | float, str | float]
Chooser = Callable[[onnx.NodeProto, set[str]], Sequence[Operands]]


class Watched(NamedTuple):
    node: onnx.NodeProto
    #: Whether the operands depend on the boxes, and not only on how many there are.
    on_values: bool
    #: Outputs that hold all values of the operands, broadcast together and flattened.
    left: str
    right: str


def with_watches(
    model: onnx.ModelProto, varying: set[str], choose: Chooser
) -> tuple[onnx.ModelProto, list[Watched]]:
    result = copy_of(model)
    watched = _Writer(choose).visit(result.graph, set(varying))
    result.graph.output.extend(_flat(name) for one in watched for name in one[2:])
    return result, watched


def _flat(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None])


class _Writer:
    def __init__(self, choose: Chooser) -> None:
        self._choose = choose
        self._names = (f"boxforge_watch_{number}" for number in itertools.count())

    def visit(self, graph: onnx.GraphProto, varying: set[str]) -> list[Watched]:
        watched = []
        for node in list(graph.node):
            on_values = node.op_type not in MEASURING and not varying.isdisjoint(reads(node))
            for operands in self._choose(node, varying):
                left, right = (self._as_float(graph, one) for one in operands)
                spread = (
                    self._add(graph, "Expand", one, self._add(graph, "Shape", other))
                    for one, other in ((left, right), (right, left))
                )
                watched.append(Watched(node, on_values, *(self._ravel(graph, s) for s in spread)))
            for body in bodies(node):
                for one in self.visit(body, varying | {one.name for one in body.input}):
                    left, right = (self._lift(graph, node, body, name) for name in one[2:])
                    watched.append(one._replace(left=left, right=right))
            if on_values:
                varying.update(node.output)
        return watched

    def _add(self, graph: onnx.GraphProto, op: str, *inputs: str, **attributes: Any) -> str:
        name = next(self._names)
        graph.node.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def _constant(self, graph: onnx.GraphProto, value: np.ndarray) -> str:
        name = next(self._names)
        graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _as_float(self, graph: onnx.GraphProto, operand: str | float) -> str:
        if isinstance(operand, str):
            return self._add(graph, "Cast", operand, to=onnx.TensorProto.FLOAT)
        return self._constant(graph, np.array(operand, np.float32))

    def _ravel(self, graph: onnx.GraphProto, name: str) -> str:
        return self._add(graph, "Reshape", name, self._constant(graph, np.array([-1], np.int64)))

    def _lift(
        self, graph: onnx.GraphProto, node: onnx.NodeProto, body: onnx.GraphProto, name: str
    ) -> str:
        """Carries a body's flat tensor out to `graph`."""
        outer, nothing = next(self._names), np.zeros(0, np.float32)
        if node.op_type == "Loop":
            # As state, since its length may change from one trip to the next.
            state, so_far = len(body.input) - 2, next(self._names)
            node.input.extend([""] * (2 - len(node.input)) + [self._constant(graph, nothing)])
            node.output.insert(state, outer)
            body.input.append(_flat(so_far))
            body.output.insert(1 + state, _flat(self._add(body, "Concat", so_far, name, axis=0)))
            return outer
        node.output.append(outer)
        for branch in bodies(node):
            own = name if branch == body else self._constant(branch, nothing)
            branch.output.append(_flat(self._add(branch, "Identity", own)))
        for attribute in node.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)
        return self._ravel(graph, outer)
