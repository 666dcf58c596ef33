"""Finds where a model's learned layers end, and runs what follows on chosen inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge._util.types import Arrays
from boxforge.graph import op_kinds as kinds
from boxforge.graph.edit import to_graph
from boxforge.graph.extract import part_of
from boxforge.graph.query import ancestors, data_tensors, outputs_of, reads
from boxforge.graph_rewrite.layers import is_learned
from boxforge.graph_rewrite.normalise.conditionals import inline_conditionals
from boxforge.graph_rewrite.unrecognised import UnrecognisedError
from boxforge.models import fed_inputs, open_session, run_on


class Tail:
    """Everything between the last learned layers and the outputs.

    With `late`, whatever leads to a TopK ahead of suppression counts as decode, and so stays.
    """

    def __init__(
        self, model: onnx.ModelProto, data_inputs: Collection[str], late: bool = False
    ) -> None:
        self._data_inputs = data_inputs
        self.model = inline_conditionals(model)
        #: The tensors of the model as it is stored, which are the ones that a cut may fall on.
        self.stored = {name for node in model.graph.node for name in (*node.input, *node.output)}
        self.graph = to_graph(self.model).toposort(recurse_subgraphs=False)
        self.tensors: dict[str, gs.Tensor] = self.graph.tensors()
        #: The tensors that depend on the image's pixels, not just on its size.
        self.data = data_tensors(self.graph.nodes, data_inputs)
        outputs = [tensor.name for tensor in self.graph.outputs]
        self.nodes = self.leading_to(outputs)
        chosen = self.following(self.nodes, [n for n in self.nodes if n.op in kinds.CHOOSING])
        #: The outputs that hold detections. A raw model has none.
        self.detections = [name for name in outputs if name in outputs_of(chosen)]
        self.other_outputs = [name for name in outputs if name not in self.detections]
        region = self.leading_to(self.detections)
        suppressed = outputs_of(node for node in region if node.op in kinds.SUPPRESSING)
        #: The TopK nodes ahead of a suppression node.
        self.early_rankings = [node for node in self.leading_to(suppressed) if node.op == "TopK"]
        staying = set(map(id, self.leading_to(outputs_of(self.early_rankings)) if late else []))
        #: From the first comparison or ranking on.
        self.selecting = self.following(
            region, [node for node in region if decides(node) and id(node) not in staying]
        )

        nodes = self.leading_to(outputs, with_constants=True)
        names = [
            tensor.name for node in nodes for tensor in (*reads(node), *node.outputs)
        ] + outputs
        hidden = outputs_of(self.selecting)
        self._shown = [name for name in names if name in self.data and name not in hidden]
        self._session: Any = None

    def leading_to(self, names: Iterable[str], with_constants: bool = False) -> list[gs.Node]:
        """The tail's nodes that compute these, perhaps with those that work out shapes for them."""
        tensors = [self.tensors[name] for name in names]
        found = ancestors(tensors, lambda n: self.reads_data(n) and not is_learned(n, self.data))
        if with_constants:
            inner = found
            found = ancestors(tensors, lambda node: id(node) in inner or not self.reads_data(node))
        return [node for node in self.graph.nodes if id(node) in found]

    def following(self, nodes: Sequence[gs.Node], starts: Sequence[gs.Node]) -> list[gs.Node]:
        """Those of `nodes` that are among `starts` or depend on one."""
        reached, found = outputs_of(starts), []
        for node in nodes:
            if any(tensor.name in reached for tensor in (*reads(node), *node.outputs)):
                found.append(node)
                reached |= outputs_of([node])
        return found

    def entering(self, nodes: Sequence[gs.Node], ends: Sequence[str] = ()) -> list[str]:
        """The data that `nodes` and `ends` take from elsewhere."""
        names = dict.fromkeys([*(tensor.name for node in nodes for tensor in reads(node)), *ends])
        inner = outputs_of(nodes)
        return [name for name in names if name in self.data and name not in inner]

    def last_layers(self, names: Sequence[str]) -> list[str]:
        return self.entering(self.leading_to(names), names)

    def reads_data(self, node: gs.Node) -> bool:
        return any(tensor.name in self.data for tensor in node.outputs)

    def batch_of(self, traced: Arrays) -> int:
        return next((len(traced[name]) for name in self._data_inputs if traced[name].ndim > 2), 1)

    def zero_trace(self, feeds: Arrays) -> dict[str, np.ndarray]:
        """The inputs, and the tail's tensors as far as selection."""
        wanted = [name for name in self._shown if name not in feeds]
        if not wanted:
            return dict(feeds)
        self._session = self._session or open_session(part_of(self.model, wanted), optimise=False)
        values = run_on(self._session, feeds)
        if not all(isinstance(array, np.ndarray) for array in values.values()):
            raise UnrecognisedError("its outputs are not tensors")
        return {**feeds, **values}


class Span:
    """The tail from the tensors `starts` to `ends`, to be run on made-up values.

    With `unclipped`, its fixed bounds do nothing, so that they cannot hide what a value is.
    """

    def __init__(
        self, tail: Tail, starts: Sequence[str], ends: Sequence[str], unclipped: bool = False
    ) -> None:
        self.tail, self.starts, self.ends, self.data = tail, tuple(starts), tuple(ends), tail.data
        inside = ancestors(
            [tail.tensors[name] for name in ends],
            lambda node: tail.reads_data(node) and not outputs_of([node]) <= set(starts),
        )
        reached = data_tensors(tail.graph.nodes, starts).difference(starts)
        self.nodes = [n for n in tail.nodes if id(n) in inside and outputs_of([n]) & reached]
        self._computed = outputs_of(self.nodes).difference(starts)
        bounded = {
            node.outputs[0].name: [
                tensor.name for tensor in node.inputs if tensor.name in tail.data
            ]
            for node in self.nodes
            if unclipped and node.op in kinds.BOUNDING - {"Abs"}
        }
        self._unclipped = {name: read for name, read in bounded.items() if len(read) == 1}
        self._sessions: dict[tuple[str, ...], Any] = {}

    def run(self, wanted: Sequence[str], feeds: Arrays) -> dict[str, np.ndarray]:
        """`feeds` is a zero-input trace, with the starts and perhaps some inputs replaced."""
        key = tuple(dict.fromkeys(name for name in wanted if name not in self.starts))
        if key and key not in self._sessions:
            self._sessions[key] = open_session(self.extract(key, feeds), optimise=False)
        given = {name: feeds[name] for name in self.starts if name in wanted}
        return given | run_on(self._sessions[key], feeds) if key else given

    def extract(self, wanted: Sequence[str], feeds: Arrays) -> onnx.ModelProto:
        given = {name: array for name, array in feeds.items() if name not in self._computed}
        part = part_of(self.tail.model, wanted, given)
        for node in part.graph.node:
            if read := self._unclipped.get(node.output[0]):
                node.CopyFrom(onnx.helper.make_node("Identity", read, node.output))
        return part


def count_tail_nodes(model: onnx.ModelProto, left_out: Collection[str] = ()) -> int:
    """The nodes from the last learned layers to the outputs, but for those `left_out`."""
    tail = Tail(model, [info.name for info in fed_inputs(model)])
    outputs = [info.name for info in model.graph.output if info.name not in left_out]
    return sum(node.op != "Constant" for node in tail.leading_to(outputs, with_constants=True))


def decides(node: gs.Node) -> bool:
    """Whether it compares or ranks, other than to steady a softmax that was written out."""
    if node.op == "ReduceMax" and all(reader.op == "Sub" for reader in node.outputs[0].outputs):
        return not node.outputs[0].outputs
    return node.op in kinds.COMPARING | kinds.RANKING | kinds.CHOOSING
