"""Polygraphy runners for the ways in which a converted model can run."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from polygraphy.backend.base import BaseRunner
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.common import TensorMetadata

from boxforge.calib import with_explicit_rounding
from boxforge.converted import OpNode
from boxforge.models import open_session, with_outputs
from boxforge.native.cpu import NativeOp


@dataclass(frozen=True)
class Side:
    """One way to run a model. It may be fed from an earlier side's outputs."""

    runner: Any
    #: Those of its inputs that have a batch axis.
    inputs: tuple[str, ...]
    thresholds: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.runner.name

    def run(self, tensors: Mapping[str, np.ndarray], images: slice) -> dict[str, np.ndarray]:
        feeds = {name: tensors[name][images] for name in self.inputs} | dict(self.thresholds)
        outputs = self.runner.infer(feeds, check_inputs=False)
        # TensorRT's runner reuses its buffers.
        return {name: np.array(array) for name, array in outputs.items()}


class NativeOpRunner(BaseRunner):
    """One op in the CPU library, which shares its geometry and decoding with the CUDA kernels."""

    def __init__(self, found: OpNode, name: str) -> None:
        super().__init__(name=name, prefix="boxforge-runner")
        self._found, self._op = found, NativeOp(found.op, found.values)

    def get_input_metadata_impl(self) -> TensorMetadata:
        described = TensorMetadata()
        slots = self._found.op.input_slots(self._found.values)
        for name, slot in zip(self._found.node.input, slots, strict=True):
            described.add(name, np.float32, slot.dims)
        return described

    def infer_impl(self, feed_dict: Mapping[str, np.ndarray]) -> OrderedDict[str, np.ndarray]:
        outputs = self._op([feed_dict[name] for name in self._found.node.input])
        names = [tensor.name for tensor in self._found.op.outputs]
        return OrderedDict(zip(names, outputs, strict=True))


def cpu_sides(converted: onnx.ModelProto, found: OpNode, image_input: str) -> list[Side]:
    """The file as any onnxruntime runs it, then the native op on the same head maps."""
    open_session(converted)  # The rounded copy is all FP32, and would hide a clash of types.
    thresholds = found.default_thresholds()
    maps = tuple(name for name in found.node.input if name not in thresholds)
    exposed = [*maps, *filter(None, found.node.output)]
    session = open_session(with_outputs(with_explicit_rounding(converted), exposed))
    return [
        Side(OnnxrtRunner(session, name="ONNX function"), (image_input,), thresholds),
        Side(NativeOpRunner(found, name="CPU library"), maps, thresholds),
    ]
