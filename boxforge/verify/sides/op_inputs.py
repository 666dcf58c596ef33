"""What a converted model's op sees ahead of NMS, found by running it without suppression."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx

from boxforge.artifact.model import OpNode
from boxforge.calib.detecting import Tail
from boxforge.detections import Decoded, Detections, scaled_boxes
from boxforge.models import class_names, declared_shape
from boxforge.ops import NMS
from boxforge.verify.before_nms import Anchors

Arrays = Mapping[str, np.ndarray]
_MOST_CANDIDATES = 30_000


class OpInputs:
    def __init__(self, op: OpNode) -> None:
        self._op, self._names = op, Tail(op).inputs
        self._tails: dict[tuple[float, int, bool], Tail] = {}

    def class_count(self, model: onnx.ModelProto) -> int | None:
        values = self._op.values
        if values.get("class_count"):
            return values["class_count"]
        position, axis = (1, -1) if self._op.op is NMS else (len(values["strides"]), 1)
        for info in onnx.shape_inference.infer_shapes(model).graph.value_info:
            shape = declared_shape(info) if info.name == self._names[position] else []
            if shape and isinstance(width := shape[axis], int):
                return width // values.get("anchors_per_cell", 1)
        return len(class_names(model)) or None

    def have_nan(self, tensors: Arrays, image: int) -> bool:
        return any(np.isnan(tensors[name][image].max(initial=0)) for name in self._names)

    def anchors(self, tensors: Arrays) -> list[Anchors]:
        """For each image of the batch."""
        lowest = float(self._op.op.attribute("score_threshold").low or 0)
        listed = self._run(tensors, lowest, self._anchor_count(tensors), multi_label=False)
        return [Anchors(np.asarray(one.anchors), one.boxes, one.scores, lowest) for one in listed]

    def decoded(self, tensors: Arrays, image: int, lowest: float, kept: Detections) -> Decoded:
        """In the units of `kept`, the image's detections."""
        lowest = max(lowest, float(self._op.op.attribute("score_threshold").low or 0))
        own = {name: tensors[name][image : image + 1] for name in self._names}
        (listed,) = self._run(own, lowest, _MOST_CANDIDATES, multi_label=True)
        _, firsts, rows = np.unique(np.asarray(listed.anchors), True, True)
        scores = np.zeros((len(firsts), listed.classes.max(initial=0) + 1), np.float32)
        scores[rows, listed.classes] = listed.scores
        return Decoded(scaled_boxes(listed.boxes[firsts], _units(listed, kept)), scores)

    def _anchor_count(self, tensors: Arrays) -> int:
        if self._op.op is NMS:
            return tensors[self._names[0]].shape[1]
        maps = [tensors[name] for name in self._names[: len(self._op.values["strides"])]]
        return sum(one[0, 0].size for one in maps) * self._op.values["anchors_per_cell"]

    def _run(
        self, tensors: Arrays, lowest: float, most: int, multi_label: bool
    ) -> list[Detections]:
        most = min(max(most, 1), int(self._op.op.attribute("max_det").high or most))
        if (key := (lowest, most, multi_label)) not in self._tails:
            self._tails[key] = Tail(
                self._op, score_threshold=lowest, multi_label=int(multi_label), suppression="none",
                max_det=most, max_candidates=most, max_per_class=0,
            )  # fmt: skip
        return self._tails[key](tensors, len(tensors[self._names[0]]))


def _units(listed: Detections, kept: Detections) -> tuple[float, float]:
    """Nodes after the op may rescale its boxes. The best candidate is always kept, and shows it."""
    if not len(listed) or not len(kept):
        return 1, 1
    before, after = (np.abs(one.boxes[0, :4]).reshape(2, 2).sum(axis=0) for one in (listed, kept))
    x, y = np.divide(after, before, out=np.ones(2), where=(before > 0) & (after > 0))
    return float(x), float(y)
