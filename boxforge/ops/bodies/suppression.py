"""Suppression, with fixed shapes so that TensorRT can build it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from boxforge.ops.bodies.overlap import measure_for
from boxforge.ops.schema import Values

if TYPE_CHECKING:
    from boxforge.ops.builder import Builder, Value

_TILE_ROWS = 32


def kept_mask(
    g: Builder,
    values: Values,
    box: Sequence[Value],
    labels: Value,
    valid: Value,
    limit: Value,
    width: int,
) -> Value:
    """1 for each of the `width` ordered candidates that is kept. The tensors are [B, width]."""
    alive = valid.cast(np.float32)
    if values["suppression"] == "none":
        return alive
    overlap, shapes = measure_for(g, values["overlap"], box)
    form, ranks = type(shapes), np.arange(width)
    columns = [one.unsqueeze(1) for one in (*shapes, labels)]

    def hits(rows: list[Value]) -> Value:
        """[B, rows, width]: whether a row's box would suppress a column's."""
        rows = [one.unsqueeze(2) for one in rows]
        above = overlap(g, form(*rows[:-1]), form(*columns[:-1])) > limit
        return above if values["class_agnostic"] else above & g.op("Equal", rows[-1], columns[-1])

    def keep_the_best(_trip: Value, waiting: Value, kept: Value) -> tuple[Value, list[Value]]:
        best = g.op("ArgMax", waiting, axis=1, keepdims=1)
        is_best = g.op("Equal", best, ranks)
        rows = [g.op("GatherElements", one, best, axis=1) for one in (*shapes, labels)]
        kept = g.where(is_best & (waiting > 0.0), 1.0, kept)
        waiting = g.where(hits(rows).reshape(-1, width) | is_best, 0.0, waiting)
        return waiting.max(0, 1) > 0.0, [waiting, kept]

    if values["suppression"] == "greedy":
        priority = alive * (width - ranks).astype(np.float32)
        trips = width if values["max_per_class"] else min(values["max_det"], width)
        return g.loop(trips, [priority, alive * 0.0], keep_the_best)[1]

    in_use = (alive * (ranks + 1).astype(np.float32)).max(0, 1).cast(np.int64)

    def apply_a_tile(trip: Value, kept: Value) -> tuple[Value, list[Value]]:
        tile = g.op("Min", trip * _TILE_ROWS + np.arange(_TILE_ROWS), width - 1)
        hit = hits([one.pick(tile, axis=1) for one in (*shapes, labels)])
        hit = hit & (tile.unsqueeze(1) < ranks) & valid.pick(tile, axis=1).unsqueeze(2)
        kept = kept * (1.0 - hit.cast(np.float32).max(1))
        return (trip + 1) * _TILE_ROWS < in_use, [kept]

    return g.loop(-(-width // _TILE_ROWS), [alive], apply_a_tile)[0]
