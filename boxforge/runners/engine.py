"""Runners for a TensorRT engine: Polygraphy's, and the pycuda session that `load` returns."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from boxforge._util.types import Tensors
from boxforge.engine.context_calls import EngineTensor
from boxforge.engine.loading import described, load_engine
from boxforge.models import ModelInterface
from boxforge.runners.runner import Runner


class EngineRunner(Runner):
    def __init__(self, trt_runner: Any, interface: ModelInterface) -> None:
        """Activates Polygraphy's runner. Its errors and TensorRT's have no common base."""
        self.interface, self._active = interface, contextlib.ExitStack()
        self._runner = self._active.enter_context(trt_runner)

    def run(self, feeds: Mapping[str, np.ndarray]) -> Tensors:
        own = {name: feeds[name] for name in self.interface.input_names}
        outputs = self._runner.infer(own, check_inputs=False)
        return {name: np.array(array) for name, array in outputs.items()}  # It reuses its buffers.

    def close(self) -> None:
        self._active.close()


class PycudaRunner(Runner):
    """It needs no manifest, and a threshold that is left out takes the converted value."""

    def __init__(self, path: Path) -> None:
        self.session = load_engine(path)
        if stored := described(path):
            self.interface = stored.interface
        else:
            self.interface = ModelInterface(
                tuple(map(_declared, self.session.inputs.values())), (), {}
            )

    def run(self, feeds: Mapping[str, np.ndarray]) -> Tensors:
        return self.session.run(
            {name: feeds[name] for name in self.session.inputs if name in feeds}
        )

    def close(self) -> None:
        self.session.close()


def _declared(tensor: EngineTensor) -> onnx.ValueInfoProto:
    """At the shape that it was tuned for, but with an open batch where it takes several."""
    shape = list[int | str](tensor.opt)
    if tensor.shape[:1] == (-1,):
        shape[0] = "batch"
    dtype = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(tensor.name, dtype, shape)
