"""Compares a tensor with the oracle on fresh boxes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable

import numpy as np

from boxforge.errors import InputError
from boxforge.graph_rewrite.overlaps import scenes
from boxforge.graph_rewrite.overlaps.layout import MEASURES, Layout, Rows, Source, as_overlap
from boxforge.graph_rewrite.overlaps.probe import Probe, runner
from boxforge.graph_rewrite.overlaps.tolerance import (
    NOTABLE,
    TINY,
    Pairs,
    departures,
    faults,
    joined,
)
from boxforge.graph_rewrite.overlaps.wiring import constants
from boxforge.models import with_outputs

_PAIRS, _MOST_RUNS, _MOST_CHECKED = 900, 300, 20_000
#: The proof has longer lists than this, so it sees any limit up to here on the number of boxes.
LONGEST_SEEN = 64
#: Batch, N and M.
_OTHER_SIZES = (1, 1, 1), (2, 2, 2), (1, 67, 3), (1, 1, 67), (67, 2, 1), (5, 0, 3), (1, 3, 0)

Draw = Callable[[np.random.Generator, int], scenes.Pair]


class MismatchError(Exception):
    """Why a subgraph stays."""


def arrange(
    layout: Layout, rows: Rows, draw: Draw, rng: np.random.Generator, runs: int = 1
) -> list[scenes.Pair]:
    """For each run, both sides as [shared, own, 5]. Partners share a row, or follow each other."""
    shared, n, m = rows.counts
    most = max(n, m)
    a, b = (one.reshape(runs, shared, most, 5) for one in draw(rng, runs * shared * most))
    if layout.is_with_itself:
        a[:, :, 1::2] = b[:, :, :-1:2]
        return [(one, one) for one in a]
    return list(zip(a[:, :, :n], b[:, :, :m], strict=True))


def partners(layout: Layout, rows: Rows) -> int:
    shared, n, m = rows.counts
    return max(shared * min(n, m) // (2 if layout.is_with_itself else 1), 1)


def roomy_rows(layout: Layout) -> Rows:
    """Sizes that give many pairs a run, as far as the axes are free."""
    return _resized(layout, *((2, 13, 17) if not layout.is_aligned else (30, 0, 0)))


class Proof:
    def __init__(self, probe: Probe, result: str, layout: Layout) -> None:
        self.probe, self.result, self.layout = probe, result, layout
        self._run = runner(with_outputs(probe.model, [result]))
        self._rng = np.random.default_rng(1)
        stored = constants(probe.model.graph)
        small = [np.abs(one[np.abs(one) <= TINY]) for one in stored if one.dtype.kind == "f"]
        self.epsilon = max((float(one.max(initial=0)) for one in small), default=0.0)
        self.rows = layout.rows
        try:
            self.dtype = self._values(roomy_rows(layout), scenes.crowd).dtype
            self.rows = roomy_rows(layout)
        except InputError:
            self.dtype = self._values(self.rows, scenes.crowd).dtype

    def check(self) -> list[str]:
        """Returns the departures of the subgraph from the op, or raises MismatchError."""
        self._agree(self.rows, scenes.crowd, 1)
        pixels = self._agree(self.rows, scenes.varied, _PAIRS)
        tiny = functools.partial(scenes.varied, sides=scenes.NORMALISED)
        small = self._agree(self.rows, tiny, _PAIRS // 3)
        self._check_sizes()
        seen = joined([pixels, small, self._sample(scenes.degenerate)])
        return departures(
            seen, self._sample(scenes.without_area), self.layout.measure, self.epsilon
        )

    def _values(self, rows: Rows, draw: Draw) -> np.ndarray:
        a, b = arrange(self.layout, rows, draw, self._rng)[0]
        return self._run(self.probe.box_feeds(self.layout, rows, a, b))[self.result]

    def _pairs(self, rows: Rows, a: np.ndarray, b: np.ndarray, complete: bool) -> Pairs:
        got = self._run(self.probe.box_feeds(self.layout, rows, a, b))[self.result]
        shape = self.layout.result_shape(rows)
        # A Loop that never runs does not know the other axes of its empty result.
        if got.shape != shape and (got.size or math.prod(shape)):
            raise MismatchError(f"it has shape {list(got.shape)} where {list(shape)} is due")
        shared, n, m = rows.counts
        most = _MOST_CHECKED if complete else 200
        picks = np.arange(got.size)
        if got.size > most:
            image, row = np.divmod(np.arange(shared * min(n, m)), min(n, m))
            partner = np.minimum(row ^ 1, m - 1) if self.layout.is_with_itself else row
            others = np.random.default_rng(0).integers(got.size, size=most)
            picks = np.concatenate([((image * n + row) * m + partner)[:_MOST_CHECKED], others])
        image, i, j = np.unravel_index(picks, rows.counts) if got.size else (picks,) * 3
        if self.layout.is_with_itself:
            picks, image, i, j = (one[i != j] for one in (picks, image, i, j))
        first, second = a[image, i], b[image, j]
        return Pairs(first, second, as_overlap(self.layout.form, got.ravel()[picks], first, second))

    def _agree(self, rows: Rows, draw: Draw, count: int) -> Pairs:
        runs = min(math.ceil(count / partners(self.layout, rows)), _MOST_RUNS)
        drawn = arrange(self.layout, rows, draw, self._rng, runs)
        complete = draw is scenes.crowd
        each = [self._pairs(rows, a, b, complete) for a, b in drawn]
        pairs = joined(each)
        failed = self._faults(pairs).reshape(runs, -1)
        for run in np.flatnonzero(failed.any(axis=1)):
            # A vertex that lands on an edge upsets many subgraphs. That accident goes away when
            # the boxes move a little, and a clip, gate or wrong formula does not.
            lasting = failed[run]
            for _ in range(2):
                a, b = (scenes.nudged(self._rng, one, 5e-4) for one in drawn[run])
                b = a if self.layout.is_with_itself else b
                lasting = lasting & self._faults(self._pairs(rows, a, b, complete))
            accidents = failed[run] & (each[run].a[:, 4] != each[run].b[:, 4])
            if lasting.any() or accidents.sum() > 3 + accidents.size / 100:
                worst = int(np.argmax(lasting if lasting.any() else accidents))
                raise MismatchError(self._example(*(one[worst] for one in each[run])))
        self._check_level(pairs, failed.ravel())
        return Pairs(*(one[~failed.ravel()] for one in pairs))

    def _check_level(self, pairs: Pairs, failed: np.ndarray) -> None:
        """Moving the boxes also parts equal angles and centres, so a gate on those needs this."""
        overlapping = MEASURES[self.layout.measure](pairs.a, pairs.b) > 0.01
        for columns in (slice(0, 2), slice(4, 5)):
            level = (pairs.a[:, columns] == pairs.b[:, columns]).all(axis=1) & overlapping
            wrong = level & failed & np.isfinite(pairs.got)
            if wrong.sum() > max(2, level.sum() * 0.8):
                raise MismatchError(self._example(*(one[np.argmax(wrong)] for one in pairs)))

    def _example(self, a: np.ndarray, b: np.ndarray, got: np.ndarray) -> str:
        boxes = " and ".join("(" + ", ".join(f"{v:.5g}" for v in box) + ")" for box in (a, b))
        due = float(MEASURES[self.layout.measure](a[None], b[None])[0])
        return f"for {boxes} it gives an overlap of {got:.6g}, not {due:.6g}"

    def _faults(self, pairs: Pairs) -> np.ndarray:
        return faults(pairs, self.layout.measure, self.epsilon, self.dtype)

    def _check_sizes(self) -> None:
        layout = self.layout
        full = layout.split(*(_full_rows(side.lead) for side in (layout.a, layout.b)))
        self._check_places(self.rows)
        for rows in dict.fromkeys([full, *(_resized(layout, *one) for one in _OTHER_SIZES)]):
            # What the original cannot run, it cannot disagree on.
            with contextlib.suppress(InputError):
                self._agree(rows, scenes.crowd, 1)
                if rows == full:
                    self._check_places(rows)

    def _check_places(self, rows: Rows) -> None:
        """One pair in every place: this covers a diagonal, and a matrix too large to check."""
        shared, n, m = rows.counts
        first, second = scenes.crowd(self._rng, 1)
        a, b = np.tile(first, (shared, n, 1)), np.tile(second, (shared, m, 1))
        b = a if self.layout.is_with_itself else b
        got = self._run(self.probe.box_feeds(self.layout, rows, a, b))[self.result]
        if not np.allclose(got, got.flat[0], atol=NOTABLE, equal_nan=True):
            raise MismatchError("it treats some places in the result apart, such as the diagonal")

    def _sample(self, draw: Draw) -> Pairs:
        runs = math.ceil(24 / partners(self.layout, self.rows))
        drawn = arrange(self.layout, self.rows, draw, self._rng, runs)
        return joined(self._pairs(self.rows, a, b, complete=False) for a, b in drawn)


def _full_rows(source: Source) -> list[int]:
    """A free axis keeps its probed size."""
    return [(source.shape if source.free[at] else source.full_shape)[at] for at in source.row_axes]


def _resized(layout: Layout, shared: int, n: int, m: int) -> Rows:
    def sizes(source: Source, own: int) -> list[int]:
        wanted = [shared] * layout.shared_axes + [min(own, 2)] * len(source.rows)
        if len(source.rows) > layout.shared_axes:
            wanted[len(source.rows) - 1] = own
        return [
            size if source.free[at] or source.shape != source.full_shape else source.shape[at]
            for at, size in zip(source.row_axes, wanted, strict=False)
        ]

    a, b = sizes(layout.a.lead, n), sizes(layout.b.lead, n if layout.is_with_itself else m)
    fixed = [not layout.b.lead.free[at] for at in layout.b.lead.row_axes[: layout.shared_axes]]
    a[: len(fixed)] = [b[at] if is_fixed else a[at] for at, is_fixed in enumerate(fixed)]
    return layout.split(a, b)
