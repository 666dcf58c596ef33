"""Runs an ONNX file: its layers in onnxruntime, and its NMS op in the native library.

The op's own results are read, so the layout of the file's outputs does not matter, and any rule
can be changed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxforge.artifact.model import is_converted
from boxforge.calib import uses_fp16
from boxforge.commands.rewriting import Choices, rewrite_model
from boxforge.detecting.network import Arrays, Network
from boxforge.detecting.units import pixel_at_the_op
from boxforge.errors import InputError
from boxforge.feeding import PreprocessingLike, resolve_preprocessing
from boxforge.files.writing import StrPath
from boxforge.graph_rewrite import Interface
from boxforge.models import ImageInput, fed_inputs, read_model, sample_feeds
from boxforge.native.cpu import NativeOp
from boxforge.ops.nms_common import rules_of
from boxforge.rules import NmsRules


class CpuBackend:
    def __init__(
        self,
        path: Path,
        head: StrPath | None,
        preprocessing: PreprocessingLike,
        overrides: Mapping[str, Any],
    ) -> None:
        self.model, self.notes = read_model(path), list[str]()
        ImageInput.of(self.model)  # Its refusal says why the model takes no image.
        if not is_converted(self.model):
            self.model, self.notes = _rewritten(path, self.model, head, preprocessing)
            self.description, preprocessing = "rewritten in memory, on the CPU", None
        elif head:
            raise InputError(f"--head cannot be used: {path} is converted, and holds its decode")
        else:
            self.description = "on the CPU" + _simulated(self.model)
        self.resolved = resolve_preprocessing(self.model, preprocessing)
        image = self.resolved.image or ImageInput.of(self.model)

        self._network = Network(self.model)
        op, values = self._network.nms.op, self._network.nms.values
        self.rules = _changed(rules_of(values), overrides)
        changes = asdict(self.rules) | {"thresholds": "attributes"}
        self._nms = NativeOp(op, op.check_attributes(values | changes))
        self.unused_inputs = {one.name for one in fed_inputs(self.model)} - {*self._network.inputs}
        self.rotated = values["box_kind"] == "rotated"

        blank = sample_feeds(self.model, image)
        operands = self._network.operands(blank)
        if len(operands[0]) != image.shape[0]:
            raise InputError("the model's NMS does not have one list of boxes for each image")
        self.class_count = self._network.class_count(operands)
        self.pixel: np.ndarray | None = pixel_at_the_op(self._network, image, blank, operands)

    def run(self, feeds: Arrays) -> dict[str, np.ndarray]:
        names = (one.name for one in self._network.nms.op.outputs)
        return dict(zip(names, self._nms(self._network.operands(feeds)), strict=True))

    def close(self) -> None:
        """It holds nothing but memory."""


def _rewritten(
    path: Path, original: onnx.ModelProto, head: StrPath | None, preprocessing: PreprocessingLike
) -> tuple[onnx.ModelProto, list[str]]:
    """With what had to be assumed."""
    choices = Choices.checked("fp32", {}, head, preprocessing, Interface(), None)
    result = rewrite_model(path, original, choices)
    if not result.found:
        raise InputError(f"{path} gives no detections: {result.unrecognised_because}")
    return result.model, list(result.found.assumptions)


def _simulated(model: onnx.ModelProto) -> str:
    quantises = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    precisions = ["INT8"] * quantises + ["FP16"] * uses_fp16(model)
    return f", with {' and '.join(precisions)} simulated" if precisions else ""


def _changed(rules: NmsRules, overrides: Mapping[str, Any]) -> NmsRules:
    # A plain top-k was given only as many candidates as it had rows, which other rules outgrow.
    if overrides and rules.suppression == "none" and rules.max_candidates <= rules.max_det:
        enough = max(NmsRules.max_candidates, overrides.get("max_det", rules.max_det))
        rules = replace(rules, max_candidates=enough)
    return replace(rules, **overrides)
