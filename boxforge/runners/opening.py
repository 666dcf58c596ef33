"""Picks the runner for a model or an engine."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from boxforge._util.types import Tensors
from boxforge.artifact.model import op_nodes
from boxforge.engine.stored import StoredEngine, is_engine
from boxforge.models import ModelInterface, read_model
from boxforge.ops.user_nodes import user_nodes
from boxforge.runners.cpu import CpuRunner, SessionRunner
from boxforge.runners.engine import EngineRunner, PycudaRunner
from boxforge.runners.loaded import Model
from boxforge.runners.runner import Runner


def open_runner(source: Path | onnx.ModelProto | StoredEngine, *, timed: bool = False) -> Runner:
    """By default a model runs as `verify` checks it, with FP16 and INT8 simulated.

    With `timed`, it runs as a user's program would: nothing is simulated, and an engine's file
    is opened through pycuda.
    """
    if isinstance(source, Path) and is_engine(source):
        return PycudaRunner(source) if timed else open_runner(StoredEngine.at(source))
    if isinstance(source, StoredEngine):
        return EngineRunner(source.runner(), source.interface)
    model = read_model(source) if isinstance(source, Path) else source
    if not timed:
        return CpuRunner(model)
    if op_nodes(model) or user_nodes(model):
        return _TimedRunner(model)
    return SessionRunner(model, fuse_quantisers=True)


class _TimedRunner(Runner):
    def __init__(self, model: onnx.ModelProto) -> None:
        # The executor is made to check a kernel, and its time says nothing.
        self.interface, self._model = ModelInterface.of(model), Model(model, without_kernels=True)

    def run(self, feeds: Mapping[str, np.ndarray]) -> Tensors:
        return self._model.run(
            {name: feeds[name] for name in self._model.input_names if name in feeds}
        )
