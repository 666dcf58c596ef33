"""The rotated IoU op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from boxforge.ops.bodies.overlap import ROTATED_MEASURES, Rectangles, rectangles
from boxforge.ops.schema import Shape, Values

if TYPE_CHECKING:
    from boxforge.ops.builder import Builder, Value


def rotated_iou_body(
    g: Builder, values: Values, inputs: Sequence[Value], _shapes: Sequence[Shape]
) -> list[Value]:
    def read(boxes: Value, partner_axis: int) -> Rectangles:
        boxes = boxes.cast(np.float32)
        if values["pairing"] == "pairwise":
            boxes = boxes.unsqueeze(partner_axis)
        x, y, w, h, turn = (boxes.pick(column, axis=-1) for column in range(5))
        if values["angle"] == "radians":
            return rectangles(g, x, y, w, h, g.op("Cos", turn), g.op("Sin", turn))
        sin, cos = turn, boxes.pick(5, axis=-1)
        length = g.op("Sqrt", sin * sin + cos * cos)
        return rectangles(g, x, y, w, h, cos / length, sin / length)

    return [ROTATED_MEASURES[values["overlap"]](g, read(inputs[0], 2), read(inputs[1], 1))]
