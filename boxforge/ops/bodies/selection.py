"""From merits to padded detections: what the two NMS ops share.

Candidates are taken a round at a time, with fixed shapes so that TensorRT can build it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from boxforge.ops.bodies.overlap import all_finite, measure_for, shape_columns
from boxforge.ops.schema import Values

if TYPE_CHECKING:
    from boxforge.ops.builder import Builder, Value

#: The largest k for which TensorRT builds a TopK.
TOP_K_LIMIT = 3840
#: Candidates are ranked, decoded and suppressed this many at a time. Most images need one round.
ROUND = 1024

_TILE_ROWS = 64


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


class Suppression:
    """Its state is a list of the candidates of earlier rounds that can suppress later ones."""

    def __init__(
        self, g: Builder, values: Values, limit: Value, step: int, most: int, offered: int | Value
    ) -> None:
        """`step` candidates make a round. There are `offered` of them, and never over `most`."""
        self._g, self._values, self._limit, self._step = g, values, limit, step
        self._kind = values["suppression"]
        # Otherwise only detections suppress.
        if self._kind == "greedy" and not values["max_per_class"]:
            most = offered = min(most, values["max_det"])
        self._most = most
        # A shape, a class and a priority.
        columns = shape_columns(values["overlap"], values["box_kind"] == "rotated") + 2
        self._earlier = Lists(g, offered, step, [np.float32] * columns)
        self.dtypes = [] if self._kind == "none" else self._earlier.dtypes

    def start(self, batch: Value) -> list[Value]:
        return self._earlier.empty(batch) if self.dtypes else []

    def apply(
        self,
        state: Sequence[Value],
        box: Sequence[Value],
        labels: Value,
        priority: Value,
        valid: Value,
    ) -> tuple[Value, list[Value]]:
        """1 for each candidate of a round that is kept, and the next state.

        The tensors are [B, step], best first. `priority` is positive, and falls with the rank.
        """
        g, alive = self._g, valid.cast(np.float32)
        if self._kind == "none":
            return alive, []
        overlap, shapes = measure_for(g, self._values["overlap"], box)
        form, candidates = type(shapes), [*shapes, labels.cast(np.float32), priority * alive]
        *later_shapes, later_labels, later_priority = (column.unsqueeze(1) for column in candidates)

        def hits(rows: Sequence[Value]) -> Value:
            """[B, rows, step]: whether a row's box would suppress a candidate's."""
            *row_shapes, row_labels, row_priority = (column.unsqueeze(2) for column in rows)
            above = overlap(g, form(*row_shapes), form(*later_shapes)) > self._limit
            above = above & (row_priority > later_priority)
            if self._values["class_agnostic"]:
                return above
            return above & g.op("Equal", row_labels, later_labels)

        if self._kind == "fast":
            state = self._earlier.extended(state, alive, candidates)
            return self._spared(state, alive, hits), state
        kept = self._greedy(candidates, self._spared(state, alive, hits), hits)
        return kept, self._earlier.extended(state, kept, candidates)

    def _spared(
        self, state: Sequence[Value], alive: Value, hits: Callable[[Sequence[Value]], Value]
    ) -> Value:
        """Those of `alive` that no listed box suppresses."""
        g, (lengths, *columns) = self._g, state
        longest = lengths.cast(np.float32).max(0, 1).cast(np.int64)
        last = g.op("Max", longest - 1, 0)

        def apply_a_tile(trip: Value, alive: Value) -> tuple[Value, list[Value]]:
            tile = g.op("Min", trip * _TILE_ROWS + np.arange(_TILE_ROWS), last)
            hit = hits([column.pick(tile, axis=1) for column in columns])
            alive = alive * (1.0 - hit.cast(np.float32).max(1))
            return ((trip + 1) * _TILE_ROWS < longest) & (alive.max(0, 1) > 0.0), [alive]

        return g.loop(-(-self._most // _TILE_ROWS), [alive], apply_a_tile, start=longest > 0)[0]

    def _greedy(
        self, candidates: Sequence[Value], alive: Value, hits: Callable[[Sequence[Value]], Value]
    ) -> Value:
        g, step = self._g, self._step

        def keep_the_best(_trip: Value, waiting: Value, kept: Value) -> tuple[Value, list[Value]]:
            best = g.op("ArgMax", waiting, axis=1, keepdims=1)
            is_best = g.op("Equal", best, np.arange(step))
            rows = [g.op("GatherElements", column, best, axis=1) for column in candidates]
            kept = g.where(is_best & (waiting > 0.0), 1.0, kept)
            waiting = g.where(hits(rows).reshape(-1, step) | is_best, 0.0, waiting)
            return waiting.max(0, 1) > 0.0, [waiting, kept]

        waiting = alive * candidates[-1]
        return g.loop(min(self._most, step), [waiting, alive * 0.0], keep_the_best)[1]


@dataclass(frozen=True)
class Lists:
    """A list for each image, which grows within a loop, in tensors of a fixed shape for TensorRT.

    Its state is the lengths [B, 1], and then a matrix for each column. Rows past a list's length
    are zero. The matrices have room for one more `step` past the capacity, where the rows that do
    not fit are left.
    """

    g: Builder
    capacity: int | Value
    #: How many rows are offered at a time.
    step: int
    column_types: Sequence[type]

    @property
    def dtypes(self) -> list[type]:
        return [np.int64, *self.column_types]

    def empty(self, batch: Value) -> list[Value]:
        widths = [1, *[self.capacity + self.step] * len(self.column_types)]
        return [zeros(self.g, batch, *pair) for pair in zip(widths, self.dtypes, strict=True)]

    def extended(
        self, state: Sequence[Value], chosen: Value, offered: Sequence[Value]
    ) -> list[Value]:
        """With the rows of `offered` for which `chosen` is 1, in order. All are [B, step]."""
        g, (length, *columns) = self.g, state
        descending = chosen * np.arange(self.step, 0, -1.0)
        priority, rows = g.multi_op("TopK", 2, descending, [self.step], axis=1)
        used, places = priority > 0.0, length + np.arange(self.step)
        result = [g.op("Min", length + chosen.sum(1).cast(np.int64).unsqueeze(1), self.capacity)]
        for column, values, dtype in zip(columns, offered, self.column_types, strict=True):
            packed = g.where(used, g.op("GatherElements", values, rows, axis=1), dtype(0))
            result.append(g.op("ScatterElements", column, places, packed, axis=1))
        return result


def zeros(g: Builder, batch: Value, width: int | Value, dtype: type) -> Value:
    """[batch, width], from two scalars."""
    columns = [width] if isinstance(width, int) else width.unsqueeze(0)
    return g.op("Expand", dtype(0), g.op("Concat", batch.unsqueeze(0), columns, axis=0))
