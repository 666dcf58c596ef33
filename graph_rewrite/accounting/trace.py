"""One run of a selection, with what accounting needs to see of it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge.graph_rewrite import node_kinds as kinds
from boxforge.graph_rewrite.tail import Arrays, Span, made_by
from boxforge.models import open_session, run_on
from boxforge.ops import NMS
from boxforge.subgraphs import unused_prefix

_DECIDING = kinds.COMPARING | kinds.MEASURING | {"ArgMax", "NonMaxSuppression", "NonZero"}
_REAL_OUTPUTS = {"TopK": slice(1), NMS.name: slice(1, 3)}


class Trace:
    """Its constants. `whole` adds each tensor's shape, its addresses, and what it bounds."""

    def __init__(self, span: Span, feeds: Arrays, whole: bool = False) -> None:
        self.span = span
        operands = [tensor.name for node in span.nodes for tensor in node.inputs if tensor.name]
        wanted = [name for name in operands if name not in span.data]
        self.shapes: dict[str, tuple[int, ...]] = {}
        if whole:
            self._run(wanted + [name for node in span.nodes for name in _watched(node)], feeds)
        else:
            self.values = span.run(wanted, feeds)
        #: The tensors that hold scores or geometry, as opposed to masks, counts and indices.
        self.real = set(span.starts)
        for node in span.nodes:
            if self.real_inputs(node) and node.op not in _DECIDING:
                outputs = node.outputs[_REAL_OUTPUTS.get(node.op, slice(None))]
                self.real.update(tensor.name for tensor in outputs)

    def _run(self, wanted: list[str], feeds: Arrays) -> None:
        """Only the shapes of the rest, since a hundred matrices of overlaps would fill memory."""
        span, made = self.span, sorted(made_by(self.span.nodes).difference(self.span.starts))
        part = span.extract([*span.ends, *wanted, *made], feeds)
        prefix = unused_prefix(part.graph, "shape_of_")
        part.graph.node.extend(onnx.helper.make_node("Shape", [n], [prefix + n]) for n in made)
        shown = [name for name in dict.fromkeys(wanted) if name not in span.starts]
        del part.graph.output[:]
        for name in (*shown, *(prefix + name for name in made)):
            part.graph.output.add(name=name)
        self.values = run_on(open_session(part, optimise=False), feeds)
        self.values |= {name: feeds[name] for name in span.starts}
        self.shapes = {name: tuple(self.values.pop(prefix + name).tolist()) for name in made}

    def real_inputs(self, node: gs.Node) -> list[str]:
        return [tensor.name for tensor in node.inputs if tensor.name in self.real]

    def constants(self, node: gs.Node) -> list[np.ndarray]:
        names = [tensor.name for tensor in node.inputs if tensor.name]
        return [self.values[name] for name in names if name not in self.span.data]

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


def _watched(node: gs.Node) -> Iterator[str]:
    addressed = node.op in kinds.MOVING | kinds.RANKING | {"Compress", "CumSum", "ReduceSum"}
    for position, tensor in enumerate(node.inputs):
        is_address = addressed and position not in value_positions(node)
        if tensor.name and (is_address or node.op in kinds.BOUNDING):
            yield tensor.name
