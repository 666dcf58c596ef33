"""One run of a selection, with what accounting needs to see of it."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from boxforge._util.types import Arrays
from boxforge.graph import op_kinds as kinds
from boxforge.graph.query import outputs_of
from boxforge.graph.trials import shapes_in, with_shape_outputs
from boxforge.graph_rewrite.detector.tail import Span
from boxforge.models import open_session, run_on


class Trace:
    """Its constants, its addresses, and what it bounds.

    Of the rest only the shapes, since a hundred matrices of overlaps would fill the memory.
    """

    def __init__(self, span: Span, feeds: Arrays) -> None:
        self.span, made = span, sorted(outputs_of(span.nodes).difference(span.starts))
        wanted = [name for node in span.nodes for name in _watched(node, span.data)]
        part = span.extract([*wanted, *made], feeds)
        del part.graph.output[:]
        for name in dict.fromkeys(name for name in wanted if name not in span.starts):
            part.graph.output.add(name=name)
        outputs = run_on(open_session(with_shape_outputs(part, made), optimise=False), feeds)
        self.values = outputs | {name: feeds[name] for name in span.starts}
        self.shapes = shapes_in(outputs)

    def setting(self, node: gs.Node, position: int, attribute: str) -> np.ndarray | None:
        """What is an input from some opset on, and an attribute before."""
        if position < len(node.inputs) and node.inputs[position].name:
            return self.values[node.inputs[position].name]
        return np.array(node.attrs[attribute]) if attribute in node.attrs else None


def value_positions(node: gs.Node) -> list[int]:
    """The inputs whose values a node moves. The others say where from and where to."""
    if node.op == "Concat":
        return list(range(len(node.inputs)))
    return [0, 2] if node.op.startswith("Scatter") else [0]


def _watched(node: gs.Node, data: Collection[str]) -> Iterator[str]:
    addressed = node.op in kinds.MOVING | kinds.RANKING | {"Compress", "CumSum", "ReduceSum"}
    for position, tensor in enumerate(node.inputs):
        is_address = addressed and position not in value_positions(node)
        if tensor.name and (is_address or tensor.name not in data or node.op in kinds.BOUNDING):
            yield tensor.name
