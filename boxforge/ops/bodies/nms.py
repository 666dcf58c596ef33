"""The NMS op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from boxforge.ops.bodies.selection import Merits, detections, known, thresholds
from boxforge.ops.schema import Shape, Values

if TYPE_CHECKING:
    from boxforge.ops.builder import Builder, Value


def nms_body(
    g: Builder, values: Values, inputs: Sequence[Value], shapes: Sequence[Shape]
) -> list[Value]:
    boxes, scores = (value.cast(np.float32) for value in inputs[:2])
    columns = 5 if values["box_kind"] == "rotated" else 4
    per_class = values["box_sharing"] == "per_class"
    count, classes = map(known, shapes[1][1:])
    if not count:  # An unused candidate reads box 0, so there must be one.
        boxes = g.op("Pad", boxes, np.eye(2 * (3 + per_class), dtype=np.int64)[4 + per_class])
        scores = g.op("Pad", scores, [0, 0, 0, 0, 1, 0], -np.inf)

    def boxes_at(anchors: Value, labels: Value) -> list[Value]:
        if per_class:
            anchors = anchors * g.op("Shape", scores).pick(2, axis=0) + labels
        every_column = anchors.unsqueeze(2) + np.zeros((1, 1, columns), np.int64)
        chosen = g.op("GatherElements", boxes.reshape(0, -1, columns), every_column, axis=1)
        return [chosen.pick(column, axis=2) for column in range(columns)]

    merits = Merits(g.where(scores < np.inf, scores, -np.inf), 2, count, classes)
    return detections(
        g, values, merits, thresholds(g, values, inputs), boxes_at, lambda scores: scores
    )
