"""Suppression, a round of candidates at a time, with fixed shapes so that TensorRT can build it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from boxforge.ops.bodies.lists import Lists
from boxforge.ops.bodies.overlap import measure_for, shape_columns
from boxforge.ops.schema import Values

if TYPE_CHECKING:
    from boxforge.ops.builder import Builder, Value

_TILE_ROWS = 64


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
        *our_shapes, our_labels, our_priority = (column.unsqueeze(1) for column in candidates)

        def hits(rows: Sequence[Value]) -> Value:
            """[B, rows, step]: whether a row's box would suppress a candidate's."""
            *their_shapes, their_labels, their_priority = (column.unsqueeze(2) for column in rows)
            above = overlap(g, form(*their_shapes), form(*our_shapes)) > self._limit
            above = above & (their_priority > our_priority)
            if self._values["class_agnostic"]:
                return above
            return above & g.op("Equal", their_labels, our_labels)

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
