"""The decode + NMS op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from boxforge.ops.bodies.selection import Merits, detections, known, thresholds
from boxforge.ops.schema import Shape, Values

if TYPE_CHECKING:
    from boxforge.ops.builder import Builder, Value


def decode_nms_body(
    g: Builder, values: Values, inputs: Sequence[Value], shapes: Sequence[Shape]
) -> list[Value]:
    levels = len(values["strides"])
    cells = [h * w for *_, h, w in shapes[:levels] if isinstance(h, int) and isinstance(w, int)]
    logits = _flatten(g, inputs[levels : 2 * levels])
    merits = Merits(
        g.where(g.op("IsNaN", logits), -np.inf, logits),
        class_axis=1,
        anchors=sum(cells) if len(cells) == levels else None,
        classes=known(shapes[levels][1]),
    )
    score, overlap = thresholds(g, values, inputs)
    floor = g.where(score < 0.0, -np.inf, g.op("Log", score / (1.0 - score)))

    def boxes_at(anchors: Value, _labels: Value) -> list[Value]:
        return _decode(g, values, inputs, anchors)

    return detections(g, values, merits, (floor, overlap), boxes_at, partial(_sigmoid, g))


def _flatten(g: Builder, maps: Sequence[Value]) -> Value:
    return g.op("Concat", *[one.cast(np.float32).reshape(0, 0, -1) for one in maps], axis=2)


def _sigmoid(g: Builder, logits: Value) -> Value:
    # onnxruntime's own Sigmoid is not monotonic near 1, which would put scores out of order.
    return 1.0 / (1.0 + g.op("Exp", -logits))


def _locate(g: Builder, maps: Sequence[Value], anchors: Value) -> tuple[Value, Value, Value]:
    """The column, row and stride of each anchor."""
    strides = g.attribute("strides", is_list=True)
    located: list[Value] = []
    for level, one in enumerate(maps):
        height, width = (g.op("Shape", one).pick([axis], axis=0) for axis in (2, 3))
        row = anchors / width
        here = [(anchors - row * width).cast(np.float32), row.cast(np.float32)]
        here.append(strides.pick([level], axis=0))
        if located:
            here = [g.where(anchors < 0, *pair) for pair in zip(located, here, strict=True)]
        located, anchors = here, anchors - height * width
    offset = g.attribute("cell_offset")
    return located[0] + offset, located[1] + offset, located[2]


def _decode(g: Builder, values: Values, maps: Sequence[Value], anchors: Value) -> list[Value]:
    """The columns of the boxes at `anchors`."""
    levels, bins = len(values["strides"]), values["bins"]
    x, y, stride = _locate(g, maps[:levels], anchors)
    every_channel = anchors.unsqueeze(1) + np.zeros((1, 4 * bins, 1), np.int64)
    sides = g.op("GatherElements", _flatten(g, maps[:levels]), every_channel, axis=2)
    sides = sides.reshape(0, 4, bins, -1)
    weights = g.op("Exp", sides - sides.max(2).unsqueeze(2))
    distances = (weights * np.arange(float(bins))[:, None]).sum(2) / weights.sum(2)
    left, top, right, bottom = (distances.pick(side, axis=1) for side in range(4))

    if values["box_kind"] == "upright":
        return [corner * stride for corner in (x - left, y - top, x + right, y + bottom)]

    turns = _flatten(g, maps[2 * levels : 3 * levels]).pick(0, axis=1)
    turn = _sigmoid(g, g.op("GatherElements", turns, anchors, axis=1))
    angle = turn * g.attribute("angle_scale") + g.attribute("angle_offset")
    cos, sin = g.op("Cos", angle), g.op("Sin", angle)
    dx, dy = (right - left) * 0.5, (bottom - top) * 0.5
    in_cells = x + (dx * cos - dy * sin), y + (dx * sin + dy * cos), left + right, top + bottom
    return [*(column * stride for column in in_cells), angle]
