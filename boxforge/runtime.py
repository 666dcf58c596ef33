"""Runs a model on the CPU: its layers in onnxruntime, and its op in the native library."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from boxforge.converted import OpNode, op_nodes
from boxforge.errors import InputError
from boxforge.files import StrPath
from boxforge.models import (
    copy_of,
    fed_inputs,
    open_session,
    read_model,
    run_session,
    with_outputs,
)
from boxforge.native.cpu import NativeOp
from boxforge.ops.schema import Op, Values

OpFactory = Callable[[Op, Values], Callable[[Sequence[np.ndarray]], list[np.ndarray]]]


class Model:
    def __init__(self, model: onnx.ModelProto, make_op: OpFactory = NativeOp) -> None:
        self.input_names = [one.name for one in fed_inputs(model)]
        self.output_names = [one.name for one in model.graph.output]
        self._last = _final_op(model)
        defaults = self._last.default_thresholds() if self._last else {}
        self._defaults = {name: defaults[name] for name in self.input_names if name in defaults}
        if self._last:
            self._run_op = make_op(self._last.op, self._last.values)
            model = _without(model, self._last.node)
        self._session = open_session(model)

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Every output, by name. A threshold that is left out takes the converted value."""
        inputs = {**self._defaults, **inputs}
        if set(inputs) != set(self.input_names):
            raise InputError(f"the model's inputs are {self.input_names}, not {list(inputs)}")
        tensors = run_session(self._session, dict(inputs))
        if self._last:
            results = self._run_op([tensors[name] for name in self._last.node.input])
            tensors.update(zip(self._last.node.output, results, strict=False))
        return {name: tensors[name] for name in self.output_names}


def load(path: StrPath) -> Model:
    """Opens an ONNX model, converted or not."""
    return Model(read_model(Path(path)))


def _final_op(model: onnx.ModelProto) -> OpNode | None:
    """The op, if nothing follows it. Anywhere else it runs as its ONNX function."""
    read = {name for node in model.graph.node for name in node.input if name}
    return next((one for one in op_nodes(model) if not read.intersection(one.node.output)), None)


def _without(model: onnx.ModelProto, node: onnx.NodeProto) -> onnx.ModelProto:
    rest = copy_of(model)
    rest.graph.node.remove(node)
    del rest.graph.output[:]
    rest.graph.output.extend(one for one in model.graph.output if one.name not in node.output)
    return with_outputs(rest, node.input)
