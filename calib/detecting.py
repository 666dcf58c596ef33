"""Runs a converted model up to its NMS op, and that op under the rules that comparisons need."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from boxforge.artifact.model import OpNode, op_nodes
from boxforge.calib.batches import Batch
from boxforge.detections import Detections
from boxforge.graph.extract import part_of
from boxforge.models import open_session, run_on
from boxforge.native.cpu import NativeOp
from boxforge.ops import DECODE_NMS, NMS

#: The reference lists more, so that a candidate which has risen is still found in it.
CANDIDATES, _REFERENCE_CANDIDATES = 1000, 3000
_LOWEST_CANDIDATE = 0.02
USUAL_THRESHOLD = 0.25


class Findings(NamedTuple):
    """Of one image."""

    #: The best pairs of anchor and class, before suppression.
    candidates: Detections
    #: After suppression, with a score threshold that lets a weakened detection through.
    detections: Detections


def nms_op_of(model: onnx.ModelProto) -> OpNode | None:
    return next((one for one in op_nodes(model) if one.op in (DECODE_NMS, NMS)), None)


class Tail:
    def __init__(self, found: OpNode, **rules: Any) -> None:
        fed = found.values["thresholds"] == "inputs"
        self.inputs = list(found.node.input[: -2 if fed else None])
        self._names = [one.name for one in found.op.outputs]
        self._run = NativeOp(found.op, found.values | rules | {"thresholds": "attributes"})

    def __call__(self, tensors: Mapping[str, np.ndarray], samples: int) -> list[Detections]:
        results = self._run([tensors[name] for name in self.inputs])
        outputs = dict(zip(self._names, results, strict=True))
        return [Detections.from_outputs(outputs, image) for image in range(samples)]


class Detector:
    def __init__(self, model: onnx.ModelProto, is_reference: bool = False) -> None:
        found = nms_op_of(model)
        assert found, "only a detector has detections"
        count = _REFERENCE_CANDIDATES if is_reference else CANDIDATES
        threshold = min(found.values["score_threshold"], USUAL_THRESHOLD)
        self._detections = Tail(found, score_threshold=threshold)
        self._candidates = Tail(
            found, score_threshold=_LOWEST_CANDIDATE, multi_label=1, suppression="none",
            max_det=count, max_candidates=count, max_per_class=0,
        )  # fmt: skip
        part = part_of(model, self._candidates.inputs)
        self._session = open_session(part, fuse_quantisers=False)

    def __call__(self, batch: Batch) -> list[Findings]:
        tensors = run_on(self._session, batch.feeds)
        tails = (tail(tensors, batch.samples) for tail in (self._candidates, self._detections))
        return [Findings(*pair) for pair in zip(*tails, strict=True)]
