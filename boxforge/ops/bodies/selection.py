"""From merits to padded detections: what the two NMS ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from boxforge.ops.bodies.lists import Lists, zeros
from boxforge.ops.bodies.overlap import all_finite
from boxforge.ops.bodies.suppression import Suppression
from boxforge.ops.schema import Values

if TYPE_CHECKING:
    from boxforge.ops.builder import Builder, Value

#: The largest k for which TensorRT builds a TopK.
TOP_K_LIMIT = 3840
#: Candidates are ranked, decoded and suppressed this many at a time. Most images need one round.
ROUND = 1024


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
    class_count = merits.classes or g.op("Shape", merits.values).pick(merits.class_axis, axis=0)
    offered, source_of = _offers(g, merits, class_count, bool(values["multi_label"]))
    batch, length = (g.op("Shape", offered).pick(axis, axis=0) for axis in (0, 1))
    passing = (offered > floor).cast(np.int32).sum(1).unsqueeze(1)

    most = cap = values["max_candidates"]
    per_anchor = merits.classes if values["multi_label"] else 1
    if merits.anchors and per_anchor:
        entering = most = min(cap, merits.anchors * per_anchor)
    else:
        entering = g.op("Min", length, cap)
    step, filled = min(most, ROUND), min(most, values["max_det"])
    box_columns = 5 if values["box_kind"] == "rotated" else 4
    found = Lists(g, filled, step, [np.float32] * (box_columns + 1) + [np.int32] * 2)
    suppression = Suppression(g, values, overlap_limit, step, most, entering)
    quota = _Quota(g, values, class_count)
    parts = [
        ([g.op("Pad", offered, [0, 0, 0, step], -np.inf)], [np.float32]),
        (found.empty(batch), found.dtypes),
        (suppression.start(batch), suppression.dtypes),
        (quota.start(batch), quota.dtypes),
    ]

    def take_a_round(trip: Value, *state: Value) -> tuple[Value, list[Value]]:
        carried = iter(state)
        (left,), listed, earlier, counts = (list(islice(carried, len(part))) for part, _ in parts)
        best, places = g.multi_op("TopK", 2, left, [step], axis=1)
        left = g.op("ScatterElements", left, places, g.op("Min", best, -np.inf), axis=1)
        priority = (most - trip * step - np.arange(step)).cast(np.float32)
        valid = (best > floor) & (priority > 0.0) & (listed[0] < filled)
        anchors, labels = source_of(g.where(valid, places, 0))
        box = boxes_at(anchors, labels)

        valid = quota.without_the_hopeless(counts, labels, valid & all_finite(box))
        kept, earlier = suppression.apply(earlier, box, labels, priority, valid)
        kept, counts = quota.apply(counts, labels, kept)
        row = [*box, score_of(best), labels.cast(np.int32), anchors.cast(np.int32)]
        listed = found.extended(listed, kept, row)
        wants_more = (listed[0] < filled) & (passing.cast(np.int64) > (trip + 1) * step)
        return wants_more.cast(np.float32).max(0, 1) > 0.0, [left, *listed, *earlier, *counts]

    start, dtypes = ([item for part in half for item in part] for half in zip(*parts, strict=True))
    ended = g.loop(-(-most // step), start, take_a_round, dtypes=dtypes)
    count, *columns = ended[1 : 1 + len(found.dtypes)]
    padding = [0, 0, 0, values["max_det"] - filled]
    *box, scores, classes, indices = (
        g.op("Pad", g.op("Slice", column, [0], [filled], [1]), padding) for column in columns
    )
    overflow = g.op("Max", passing - np.int32(cap), np.int32(0))
    return [count.cast(np.int32), g.stack(box, axis=2), scores, classes, indices, overflow]


def known(size: int | str | None) -> int | None:
    return size if isinstance(size, int) else None


def _offers(
    g: Builder, merits: Merits, class_count: int | Value, multi_label: bool
) -> tuple[Value, Callable[[Value], tuple[Value, Value]]]:
    """The merits [B, N] of the possible candidates, and the anchors and labels at places in it."""
    if multi_label:
        order = [0, 3 - merits.class_axis, merits.class_axis]
        offered = merits.weigh(merits.values) if merits.weigh else merits.values

        def split(places: Value) -> tuple[Value, Value]:
            anchors = places / class_count
            return anchors, places - anchors * class_count

        return g.op("Flatten", g.op("Transpose", offered, perm=order), axis=1), split

    offered = merits.values.max(merits.class_axis)
    if merits.weigh:
        offered = g.op("Flatten", merits.weigh(offered.unsqueeze(merits.class_axis)), axis=1)
    best_classes = g.op("ArgMax", merits.values, axis=merits.class_axis, keepdims=0)
    return offered, lambda places: (places, g.op("GatherElements", best_classes, places, axis=1))


class _Quota:
    """`max_per_class`. Its state is the survivors so far of each class, [B, classes]."""

    def __init__(self, g: Builder, values: Values, class_count: int | Value) -> None:
        self._g, self._class_count = g, class_count
        self._most, self._is_agnostic = float(values["max_per_class"]), values["class_agnostic"]
        self.dtypes: list[type] = [np.float32] if self._most else []

    def start(self, batch: Value) -> list[Value]:
        return [zeros(self._g, batch, self._class_count, dtype) for dtype in self.dtypes]

    def without_the_hopeless(self, state: Sequence[Value], labels: Value, valid: Value) -> Value:
        """Saves work: a box of a full class is no detection, and suppresses only its like."""
        if not self._most or self._is_agnostic:
            return valid
        return valid & (self._g.op("GatherElements", state[0], labels, axis=1) < self._most)

    def apply(
        self, state: Sequence[Value], labels: Value, kept: Value
    ) -> tuple[Value, list[Value]]:
        if not self._most:
            return kept, []
        g, (counts,) = self._g, state
        members = g.op("Equal", labels.unsqueeze(2), g.op("Range", 0, self._class_count, 1))
        members = members.cast(np.float32) * kept.unsqueeze(2)
        place_in_class = ((g.op("CumSum", members, 1) + counts.unsqueeze(1)) * members).sum(2)
        return g.where(place_in_class > self._most, 0.0, kept), [counts + members.sum(1)]
