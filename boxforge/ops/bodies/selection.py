"""From merits to padded detections: what the two NMS ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from boxforge.ops.bodies.overlap import all_finite
from boxforge.ops.bodies.suppression import kept_mask
from boxforge.ops.schema import Values

if TYPE_CHECKING:
    from boxforge.ops.builder import Builder, Value

#: The largest k for which TensorRT builds a TopK.
TOP_K_LIMIT = 3840


@dataclass(frozen=True)
class Merits:
    """Scores or logits, [B, anchors, classes] or [B, classes, anchors], with -inf for none."""

    values: Value
    class_axis: int
    #: The sizes, where they are known when the body is written.
    anchors: int | None
    classes: int | None
    #: Turns `values`, or their maxima as one class, into merits. It keeps each anchor's order.
    weigh: Callable[[Value], Value] | None = None


def thresholds(g: Builder, values: Values, inputs: Sequence[Value]) -> tuple[Value, Value]:
    """For the score and for the overlap."""
    if values["thresholds"] == "attributes":
        return g.attribute("score_threshold"), g.attribute("iou_threshold")
    return inputs[-2], g.where(inputs[-1] < 0.0, 0.0, inputs[-1])


def detections(
    g: Builder,
    values: Values,
    merits: Merits,
    limits: tuple[Value, Value],
    boxes_at: Callable[[Value, Value], list[Value]],
    score_of: Callable[[Value], Value],
) -> list[Value]:
    """The op's outputs. `boxes_at(anchors, labels)` gives the columns of those boxes."""
    floor, overlap_limit = limits
    width = cap = min(values["max_candidates"], TOP_K_LIMIT)
    per_anchor = merits.classes if values["multi_label"] else 1
    if merits.anchors and per_anchor:
        width = min(cap, merits.anchors * per_anchor)
    class_count = merits.classes or g.op("Shape", merits.values).pick(merits.class_axis, axis=0)

    if values["multi_label"]:
        order = [0, 3 - merits.class_axis, merits.class_axis]
        offered = merits.weigh(merits.values) if merits.weigh else merits.values
        offered = g.op("Flatten", g.op("Transpose", offered, perm=order), axis=1)
    else:
        offered = merits.values.max(merits.class_axis)
        if merits.weigh:
            offered = g.op("Flatten", merits.weigh(offered.unsqueeze(merits.class_axis)), axis=1)
    best, places = _top(g, offered, width, fill=-np.inf)
    valid = best > floor
    anchors = places = g.where(valid, places, 0)
    if values["multi_label"]:
        anchors = places / class_count
        labels = places - anchors * class_count
    else:
        labels = g.op("ArgMax", merits.values, axis=merits.class_axis, keepdims=0)
        labels = g.op("GatherElements", labels, anchors, axis=1)
    box = boxes_at(anchors, labels)

    kept = kept_mask(g, values, box, labels, valid & all_finite(box), overlap_limit, width)
    if values["max_per_class"]:
        members = g.op("Equal", labels.unsqueeze(2), g.op("Range", 0, class_count, 1))
        members = members.cast(np.float32) * kept.unsqueeze(2)
        place_in_class = (g.op("CumSum", members, 1) * members).sum(2)
        kept = g.where(place_in_class > float(values["max_per_class"]), 0.0, kept)
    filled = min(values["max_det"], width)
    priority, rows = g.multi_op("TopK", 2, kept * np.arange(width, 0, -1.0), [filled], axis=1)
    used = priority > 0.0

    def output(column: Value, zero: object = 0.0) -> Value:
        column = g.where(used, g.op("GatherElements", column, rows, axis=1), zero)
        return g.op("Pad", column, [0, 0, 0, values["max_det"] - filled])

    passing = (offered > floor).cast(np.int32).sum(1).unsqueeze(1)
    return [
        used.cast(np.int32).sum(1).unsqueeze(1),
        g.stack([output(column) for column in box], axis=2),
        output(score_of(best)),
        output(labels.cast(np.int32), np.int32(0)),
        output(anchors.cast(np.int32), np.int32(0)),
        g.op("Max", passing - np.int32(cap), np.int32(0)),
    ]


def known(size: int | str | None) -> int | None:
    return size if isinstance(size, int) else None


def _top(g: Builder, rows: Value, count: int, fill: float) -> list[Value]:
    """TopK that also serves rows shorter than `count`."""
    return g.multi_op("TopK", 2, g.op("Pad", rows, [0, 0, 0, count], fill), [count], axis=1)
