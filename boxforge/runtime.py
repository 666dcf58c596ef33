"""Runs a model on the CPU: its layers in onnxruntime, and its ops in the native library."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from boxforge.converted import default_thresholds, op_nodes
from boxforge.errors import InputError
from boxforge.files import StrPath
from boxforge.models import fed_inputs, open_session, read_model, run_on
from boxforge.native.cpu import NativeOp
from boxforge.ops.registry import OpPaths, takes_ops
from boxforge.ops.schema import DOMAIN, Op, Values
from boxforge.subgraphs import names_read, needed_nodes, part_of

if TYPE_CHECKING:
    from boxforge.engine.session import EngineSession

OpFactory = Callable[[Op, Values], Callable[[Sequence[np.ndarray]], list[np.ndarray]]]


class Model:
    """Standard nodes run in stages: one ahead of each op, and one after the last."""

    def __init__(self, model: onnx.ModelProto, make_op: OpFactory = NativeOp) -> None:
        self.input_names = [one.name for one in fed_inputs(model)]
        self.output_names = [one.name for one in model.graph.output]
        self._model, self._defaults = model, default_thresholds(model)
        nodes = needed_nodes(model.graph.node, self.output_names)
        ordered = onnx.ModelProto(graph=onnx.GraphProto(node=nodes))
        self._ops = [(one.node, make_op(one.op, one.values)) for one in op_nodes(ordered)]
        self._stages = _stages(nodes, self.input_names, self.output_names)
        self._sessions: dict[int, Any] = {}
        #: What the first stage hands on: `finish` needs these and the inputs.
        self.frontier = self._stages[0]

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees onnxruntime's memory, so that a model and an engine can be used alike."""
        self._sessions.clear()

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Every output, by name. A threshold that is left out takes the converted value."""
        inputs = {**self._defaults, **inputs}
        if set(inputs) != set(self.input_names):
            raise InputError(f"the model's inputs are {self.input_names}, not {list(inputs)}")
        tensors = self.finish(inputs | self._run_stage(0, inputs))
        return {name: tensors[name] for name in self.output_names}

    def finish(self, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Runs from the first op on, and returns every tensor that passes between stages."""
        tensors = {name: given[name] for name in (*self.input_names, *self.frontier)}
        for stage, (node, run_op) in enumerate(self._ops, start=1):
            results = run_op([tensors[name] for name in node.input if name])
            tensors.update(zip(node.output, results, strict=False))
            tensors |= self._run_stage(stage, tensors)
        return tensors

    def _run_stage(self, stage: int, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not self._stages[stage]:
            return {}
        if stage not in self._sessions:
            given = {name: one for name, one in tensors.items() if name not in self.input_names}
            self._sessions[stage] = open_session(part_of(self._model, self._stages[stage], given))
        return run_on(self._sessions[stage], tensors)


@takes_ops
def load(path: StrPath, *, ops: OpPaths = None) -> Model | EngineSession:
    """Opens an ONNX model, converted or not, for the CPU; or a TensorRT engine, for the GPU."""
    try:
        return Model(read_model(Path(path)))
    except InputError:
        from boxforge.engine import loading  # Only now, so that a model needs nothing of it.

        if not loading.is_engine(Path(path)):
            raise
    return loading.load_engine(Path(path))


def _stages(
    nodes: Sequence[onnx.NodeProto], inputs: Sequence[str], outputs: Sequence[str]
) -> list[list[str]]:
    """For each stage, the tensors that an op, a later stage or the caller needs of it."""
    stage_of, from_ops = dict.fromkeys(inputs, 0), set[str]()
    wanted: list[dict[str, None]] = [{}]
    constants = {node.output[0] for node in nodes if node.op_type == "Constant"}

    def want(names: Iterable[str]) -> None:
        for name in (one for one in names if one not in from_ops and one not in inputs):
            wanted[stage_of.get(name, 0)][name] = None

    for node in nodes:
        read = [name for name in names_read(node) if name in stage_of and name not in constants]
        stage = max((stage_of[name] for name in read), default=0)
        if node.domain == DOMAIN:
            want(filter(None, node.input))
            stage = len(wanted)
            wanted.append({})
            from_ops.update(node.output)
        else:
            want(name for name in read if stage_of[name] < stage)
        stage_of.update(dict.fromkeys(node.output, stage))
    want(outputs)
    return list(map(list, wanted))
