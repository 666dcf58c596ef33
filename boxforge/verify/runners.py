"""Polygraphy runners for the ways in which a converted model can run."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from polygraphy.backend.base import BaseRunner
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.common import TensorMetadata

from boxforge.artifact.model import op_nodes
from boxforge.calib import with_explicit_rounding
from boxforge.errors import BoxforgeError, reason_of
from boxforge.graph.extract import part_of
from boxforge.models import fed_inputs, open_session, with_outputs
from boxforge.ops.user_nodes import user_nodes
from boxforge.runners.loaded import Model


@dataclass(frozen=True)
class Side:
    """One way to run a model. It may be fed from an earlier side's outputs."""

    runner: Any
    inputs: tuple[str, ...]
    #: One entry: the seconds that it has run for.
    times: list[float] = field(default_factory=lambda: [0.0], compare=False)

    @classmethod
    def of(cls, runner: Any, model: onnx.ModelProto) -> Side:
        return cls(runner, tuple(one.name for one in fed_inputs(model)))

    @property
    def name(self) -> str:
        return self.runner.name

    def run(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        start = time.perf_counter()
        try:
            outputs = self.runner.infer({n: tensors[n] for n in self.inputs}, check_inputs=False)
        except Exception as error:  # The runtimes' errors have no common base.
            raise BoxforgeError(f"the {self.name} failed to run: {reason_of(error)}") from None
        self.times[0] += time.perf_counter() - start
        # TensorRT's runner reuses its buffers.
        return {name: np.array(array) for name, array in outputs.items()}


class NativeOpRunner(BaseRunner):
    """A model from its first op on. The CPU library shares its geometry with the CUDA kernels."""

    def __init__(self, model: Model, name: str) -> None:
        super().__init__(name=name, prefix="boxforge-runner")
        self._model = model

    def get_input_metadata_impl(self) -> TensorMetadata:
        described = TensorMetadata()
        for name in (*self._model.input_names, *self._model.frontier):
            described.add(name, None, None)
        return described

    def infer_impl(self, feed_dict: Mapping[str, np.ndarray]) -> OrderedDict[str, np.ndarray]:
        return OrderedDict(self._model.finish(feed_dict))


def cpu_sides(
    converted: onnx.ModelProto, exposed: Iterable[str] = (), with_function: bool = True
) -> list[Side]:
    """The file as any onnxruntime runs it, then from its first op on, natively.

    Without `with_function`, the first side only gives those tensors.
    """
    open_session(converted)  # The rounded copy is all FP32, and would hide a clash of types.
    rounded = with_explicit_rounding(converted)
    # After a user's op, the second side runs layers too, and they must round as the first's do.
    native = Model(rounded, fuse_quantisers=not user_nodes(rounded))
    operands = [name for one in op_nodes(rounded) for name in one.node.input if name]
    first = with_outputs(rounded, [*native.frontier, *exposed, *operands * bool(native.kernels)])
    if not with_function:
        first = part_of(rounded, native.frontier or native.input_names[:1])
    session = open_session(first, fuse_quantisers=False)
    return [
        Side(
            OnnxrtRunner(session, name="ONNX function"), tuple(n.name for n in session.get_inputs())
        ),
        Side(NativeOpRunner(native, "CPU library"), (*native.input_names, *native.frontier)),
    ]
