"""Finds where a model's learned layers end, and runs what follows on chosen inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from boxforge.graph_rewrite import node_kinds as kinds
from boxforge.graph_rewrite.node_kinds import UnrecognisedError, ancestors, describe
from boxforge.models import fed_inputs, open_session, run_session, with_outputs

Arrays = Mapping[str, np.ndarray]


class Tail:
    """Everything between the last learned layers and the outputs.

    Its `decoding` nodes treat every anchor alike and have no branches. Its `selecting` nodes are
    the rest: the thresholds and NMS, where the model has them.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._graph = gs.import_onnx(model).toposort()
        self._input_names = {one.name for one in fed_inputs(model)}
        #: The tensors that depend on the image's pixels, not just on its size.
        self.data = self._find_data()
        self.outputs: list[gs.Tensor] = list(self._graph.outputs)

        members = ancestors(self.outputs, lambda n: self.reads_data(n) and not self._is_learned(n))
        self.nodes = [node for node in self._graph.nodes if id(node) in members]
        self._made = {tensor.name for node in self.nodes for tensor in node.outputs}
        self.head_maps = self._entering(self.nodes, self.outputs, self._made)
        #: With the nodes that compute constants and shapes for it.
        self.all_nodes = self._needed_for(self.outputs)
        #: The head maps, and any backbone tensor whose shape the tail reads.
        self.sources = self._entering(self.all_nodes, self.outputs, self._made)

        self.selecting: list[gs.Node] = []
        selected: set[str] = set()
        for node in self.nodes:
            smooth = node.op in kinds.MOVING | kinds.SMOOTH and kinds.is_standard(node)
            if not smooth or kinds.rounds(node) or any(t.name in selected for t in node.inputs):
                self.selecting.append(node)
                selected.update(tensor.name for tensor in node.outputs)
        #: The decoded tensors: where `selecting` begins, or the outputs of a raw model.
        self.decoded = self._entering(self.selecting, self.outputs, selected)

        self._backbone = open_session(with_outputs(model, self.sources), optimise=False)
        self._sessions: dict[tuple[str, ...], object] = {}
        self._tensors = self._graph.tensors()

    def reads_data(self, node: gs.Node) -> bool:
        return any(tensor.name in self.data for tensor in node.outputs)

    def check_isolated(self) -> None:
        for node in self.nodes:
            if _has_subgraph(node):
                raise UnrecognisedError(f"its post-processing has control flow, {describe(node)}")
        if unlearned := self._input_names.intersection(self.head_maps):
            raise UnrecognisedError(f"input {min(unlearned)} reaches an output past all layers")

    def blank_run(self, image_shape: Sequence[int]) -> dict[str, np.ndarray]:
        """The whole model's outputs and the tail's sources, for a black image."""
        feeds = {name: np.zeros(image_shape, np.float32) for name in self._input_names}
        return run_session(self._backbone, feeds)

    def run(self, wanted: Sequence[str], feeds: Arrays) -> dict[str, np.ndarray]:
        """Tensors of the tail. `feeds` has every source."""
        key = tuple(dict.fromkeys(wanted))
        if key not in self._sessions:
            self._sessions[key] = open_session(self.extract(key), optimise=False)
        return run_session(self._sessions[key], {name: feeds[name] for name in self.sources})

    def extract(self, wanted: Sequence[str]) -> onnx.ModelProto:
        """The part of the tail that computes `wanted`, as a model of its own."""
        tensors = [self._tensors[name] for name in wanted]
        part = gs.Graph(self._needed_for(tensors), outputs=tensors, opset=self._graph.opset)
        model = gs.export_onnx(part, do_type_check=False, opset_imports=self._model.opset_import)
        model.ir_version = max(self._model.ir_version, 4)
        model.functions.extend(self._model.functions)
        for field in ("input", "output", "value_info"):
            model.graph.ClearField(field)
        float32 = onnx.TensorProto.FLOAT
        model.graph.input.extend(
            helper.make_tensor_value_info(name, float32, None) for name in self.sources
        )
        return with_outputs(model, wanted)

    def _needed_for(self, tensors: Sequence[gs.Tensor]) -> list[gs.Node]:
        def belongs(node: gs.Node) -> bool:
            return not self.reads_data(node) or any(t.name in self._made for t in node.outputs)

        needed = ancestors(tensors, belongs)
        return [node for node in self._graph.nodes if id(node) in needed]

    def _entering(
        self, nodes: Sequence[gs.Node], outputs: Sequence[gs.Tensor], inner: set[str]
    ) -> list[str]:
        read = [tensor.name for node in nodes for tensor in node.inputs]
        names = dict.fromkeys(read + [tensor.name for tensor in outputs])
        return [name for name in names if name in self.data and name not in inner]

    def _find_data(self) -> set[str]:
        data, filtered = set(self._input_names), set[str]()
        for node in self._graph.nodes:
            inputs = {tensor.name for tensor in node.inputs}
            outputs = {tensor.name for tensor in node.outputs if tensor.name}
            if inputs & (filtered if node.op in kinds.MEASURING else data) or _has_subgraph(node):
                data |= outputs
                if node.op in kinds.FILTERING or inputs & filtered:
                    filtered |= outputs
        return data

    def _is_learned(self, node: gs.Node) -> bool:
        """A layer with weights, but for the fixed one that takes the mean of a softmax."""
        weights = [tensor for tensor in node.inputs if tensor.name not in self.data]
        if node.op not in kinds.LEARNED or not weights:
            return False
        source = next(tensor for tensor in node.inputs if tensor.name in self.data)
        while source.inputs and source.inputs[0].op in kinds.MOVING:
            source = source.inputs[0].inputs[0]
        return not (source.inputs and source.inputs[0].op == "Softmax")


def _has_subgraph(node: gs.Node) -> bool:
    return any(isinstance(value, gs.Graph) for value in node.attrs.values())
