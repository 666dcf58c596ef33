"""The decode + NMS op in standard ONNX operators.

Thresholds and the head's coding refer to the calling node's attributes. Sizes and choices are
written into the body, since TensorRT needs them as constants.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from boxforge.ops.builder import Builder, Value
from boxforge.ops.overlap_body import Shapes
from boxforge.ops.schema import Shape, Values
from boxforge.ops.suppression_body import TOP_K_LIMIT, kept_mask


def decode_nms_body(
    g: Builder, values: Values, maps: Sequence[Value], shapes: Sequence[Shape]
) -> list[Value]:
    levels, max_det = len(values["strides"]), values["max_det"]
    cap = min(values["max_candidates"], TOP_K_LIMIT)
    cells = [h * w for *_, h, w in shapes[:levels] if isinstance(h, int) and isinstance(w, int)]
    width = min(cap, sum(cells)) if len(cells) == levels else cap

    class_logits = _flatten(g, maps[levels : 2 * levels])
    class_logits = g.where(g.op("IsNaN", class_logits), -np.inf, class_logits)
    best = class_logits.max(1)
    threshold = g.attribute("score_threshold")
    floor = g.op("Log", threshold / (1.0 - threshold))
    passing = (best > floor).cast(np.int32).sum(1).unsqueeze(1)

    logits, anchors = _top(g, best, width, fill=-np.inf)
    valid = logits > floor
    anchors = g.where(valid, anchors, 0)
    labels = g.op("ArgMax", class_logits, axis=1, keepdims=0)
    labels = g.op("GatherElements", labels, anchors, axis=1)
    box, box_shapes = _decode(g, values, maps, anchors)
    valid = valid & (abs(sum(box[1:], box[0])) < np.inf)

    kept = kept_mask(g, values, box_shapes, labels, valid, width)
    priority, rows = _top(g, kept * np.arange(width, 0, -1.0), max_det, fill=0.0)
    used = priority > 0.0
    rows = g.where(used, rows, 0)

    def output(column: Value, zero: float | int = 0.0) -> Value:
        return g.where(used, g.op("GatherElements", column, rows, axis=1), zero)

    return [
        used.cast(np.int32).sum(1).unsqueeze(1),
        g.stack([output(column) for column in box], axis=2),
        output(_sigmoid(g, logits)),
        output(labels, 0).cast(np.int32),
        output(anchors, 0).cast(np.int32),
        g.op("Max", passing - np.int32(cap), np.int32(0)),
    ]


def _flatten(g: Builder, maps: Sequence[Value]) -> Value:
    return g.op("Concat", *[one.cast(np.float32).reshape(0, 0, -1) for one in maps], axis=2)


def _sigmoid(g: Builder, logits: Value) -> Value:
    # onnxruntime's own Sigmoid is not monotonic near 1, which would put scores out of order.
    return 1.0 / (1.0 + g.op("Exp", -logits))


def _top(g: Builder, rows: Value, count: int, fill: float) -> list[Value]:
    """TopK that also serves rows shorter than `count`."""
    return g.multi_op("TopK", 2, g.op("Pad", rows, [0, 0, 0, count], fill), [count], axis=1)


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


def _decode(
    g: Builder, values: Values, maps: Sequence[Value], anchors: Value
) -> tuple[list[Value], Shapes]:
    """The output columns of the boxes at `anchors`, and the same boxes for measuring overlap."""
    levels, bins = len(values["strides"]), values["bins"]
    x, y, stride = _locate(g, maps[:levels], anchors)
    every_channel = anchors.unsqueeze(1) + np.zeros((1, 4 * bins, 1), np.int64)
    sides = g.op("GatherElements", _flatten(g, maps[:levels]), every_channel, axis=2)
    sides = sides.reshape(0, 4, bins, -1)
    weights = g.op("Exp", sides - sides.max(2).unsqueeze(2))
    distances = (weights * np.arange(float(bins))[:, None]).sum(2) / weights.sum(2)
    left, top, right, bottom = (distances.pick(side, axis=1) for side in range(4))

    half_w, half_h = (left + right) * stride * 0.5, (top + bottom) * stride * 0.5
    dx, dy = (right - left) * 0.5, (bottom - top) * 0.5
    if values["box_kind"] == "upright":
        box = [corner * stride for corner in (x - left, y - top, x + right, y + bottom)]
        zero = x * 0.0
        return box, Shapes((x + dx) * stride, (y + dy) * stride, half_w, half_h, zero + 1.0, zero)

    turn = g.op("GatherElements", _flatten(g, maps[2 * levels :]).pick(0, axis=1), anchors, axis=1)
    angle = _sigmoid(g, turn) * g.attribute("angle_scale") + g.attribute("angle_offset")
    cos, sin = g.op("Cos", angle), g.op("Sin", angle)
    x, y = (x + (dx * cos - dy * sin)) * stride, (y + (dx * sin + dy * cos)) * stride
    return [x, y, half_w * 2.0, half_h * 2.0, angle], Shapes(x, y, half_w, half_h, cos, sin)
