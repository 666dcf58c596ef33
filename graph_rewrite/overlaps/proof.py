"""Compares a tensor with the oracle on fresh boxes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from boxforge.errors import InputError
from boxforge.graph_rewrite.overlaps import scenes
from boxforge.graph_rewrite.overlaps.layout import MEASURES, Layout, Rows, Source, as_overlap
from boxforge.graph_rewrite.overlaps.probe import Probe, runner
from boxforge.graph_rewrite.overlaps.wiring import constants
from boxforge.models import with_outputs

#: A constant up to this size guards against rounding; it is no rule.
TINY = 1.001e-4
#: An epsilon may lie this far from zero where it is added to the overlap itself.
_TINY_SHARE = 1.001e-5
_ROUNDING = float(np.finfo(np.float32).eps)
#: A difference of this size is worth telling.
_NOTABLE = 1e-3
_PAIRS, _MOST_RUNS, _MOST_CHECKED = 900, 300, 20_000
#: The proof has longer lists than this, so it sees any limit up to here on the number of boxes.
LONGEST_SEEN = 64
#: Batch, N and M.
_OTHER_SIZES = (1, 1, 1), (2, 2, 2), (1, 67, 3), (1, 1, 67), (67, 2, 1), (5, 0, 3), (1, 3, 0)

Draw = Callable[[np.random.Generator, int], scenes.Pair]


class MismatchError(Exception):
    """Why a subgraph stays."""


class Pairs(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    got: np.ndarray


def arrange(
    layout: Layout, rows: Rows, draw: Draw, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Both sides as [shared, own, 5]. Partners share a row, or neighbouring rows of one list."""
    shared, n, m = rows.counts
    most = max(n, m)
    a, b = (one.reshape(shared, most, 5) for one in draw(rng, shared * most))
    if layout.is_with_itself:
        a[:, 1::2] = b[:, : most - 1 : 2] if most else b
        return a, a
    return a[:, :n], b[:, :m]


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
        stored = list(constants(probe.model.graph))
        small = [np.abs(one[np.abs(one) <= TINY]) for one in stored if one.dtype.kind == "f"]
        self.epsilon = max((float(one.max(initial=0)) for one in small), default=0.0)
        self._tables = [one.shape for one in stored if one.size and (one != one.flat[0]).any()]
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
        self._check_other_sizes()
        if self.layout.is_with_itself:
            self._check_diagonal()
        return self._departures(pixels, small)

    def _values(self, rows: Rows, draw: Draw) -> np.ndarray:
        a, b = arrange(self.layout, rows, draw, self._rng)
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
        drawn = [arrange(self.layout, rows, draw, self._rng) for _ in range(runs)]
        complete = draw is scenes.crowd
        each = [self._pairs(rows, a, b, complete) for a, b in drawn]
        pairs = Pairs(*map(np.concatenate, zip(*each, strict=True)))
        faults = self._faults(pairs).reshape(runs, -1)
        for run in np.flatnonzero(faults.any(axis=1)):
            # A vertex that lands on an edge upsets many subgraphs. That accident goes away when
            # the boxes move a little, and a clip, gate or wrong formula does not.
            lasting = faults[run]
            for _ in range(2):
                a, b = (scenes.nudged(self._rng, one, 5e-4) for one in drawn[run])
                b = a if self.layout.is_with_itself else b
                lasting = lasting & self._faults(self._pairs(rows, a, b, complete))
            accidents = faults[run] & (each[run].a[:, 4] != each[run].b[:, 4])
            if lasting.any() or accidents.sum() > 3 + accidents.size / 100:
                worst = int(np.argmax(lasting if lasting.any() else accidents))
                raise MismatchError(self._example(*(one[worst] for one in each[run])))
        self._check_level(pairs, faults.ravel())
        return Pairs(*(one[~faults.ravel()] for one in pairs))

    def _check_level(self, pairs: Pairs, faults: np.ndarray) -> None:
        """Moving the boxes also parts equal angles and centres, so a gate on those needs this."""
        overlapping = MEASURES[self.layout.measure](pairs.a, pairs.b) > 0.01
        for columns in (slice(0, 2), slice(4, 5)):
            level = (pairs.a[:, columns] == pairs.b[:, columns]).all(axis=1) & overlapping
            wrong = level & faults & np.isfinite(pairs.got)
            if wrong.sum() > max(2, level.sum() * 0.8):
                raise MismatchError(self._example(*(one[np.argmax(wrong)] for one in pairs)))

    def _example(self, a: np.ndarray, b: np.ndarray, got: np.ndarray) -> str:
        boxes = " and ".join("(" + ", ".join(f"{v:.5g}" for v in box) + ")" for box in (a, b))
        due = float(MEASURES[self.layout.measure](a[None], b[None])[0])
        return f"for {boxes} it gives an overlap of {got:.6g}, not {due:.6g}"

    @np.errstate(all="ignore")
    def _faults(self, pairs: Pairs) -> np.ndarray:
        """Allows for what float32 and the subgraph's own epsilon can do to each pair."""
        a, b, got = pairs
        due = MEASURES[self.layout.measure](a, b)
        both = np.stack([a, b])
        short, long = both[..., 2:4].min(axis=2), both[..., 2:4].max(axis=2)
        area, reach = short * long, np.abs(both[..., :2]).max(axis=(0, 2)) + long.max(axis=0)
        floor = 4 * min(self.epsilon, _TINY_SHARE) + float(np.finfo(self.dtype).eps)
        if self.layout.measure == "iou":
            # The shoelace formula multiplies coordinates, and subtracts the products.
            rounding = 8 * _ROUNDING * (8 + reach**2 / area.max(axis=0))
            # An epsilon meets lengths, and the cross products of edges that may be near parallel.
            skew = np.maximum(np.abs(np.sin(2 * (a[:, 4] - b[:, 4]))), 1e-6)
            guard = 8 * self.epsilon * (1 / short.min(axis=0) + 1 / (short.min(axis=0) ** 2 * skew))
            return ~(np.abs(got - due) <= floor + rounding + guard)
        # A thin box's determinant cancels. The last square root would magnify all errors near 1.
        rounding = 4 * _ROUNDING * (4 + (long / short).max(axis=0) ** 2 + reach / short.min(axis=0))
        guard = 2 * self.epsilon * ((12 / area.min(axis=0)) ** 2 + 12 / short.min(axis=0) ** 2)
        guard += 2 * self.epsilon * (144 / area.prod(axis=0)) ** 2
        allowed = floor + rounding + guard
        got = np.where(np.isnan(got) & ((1 - due) ** 2 <= allowed), due, got)
        return ~(np.abs((1 - got) * np.abs(1 - got) - (1 - due) ** 2) <= allowed)

    def _check_other_sizes(self) -> None:
        layout = self.layout
        full = layout.split(*(_full_rows(side.lead) for side in (layout.a, layout.b)))
        if math.prod(full.sizes) > _MOST_CHECKED:
            lengths = {size for size in full.sizes if size > LONGEST_SEEN}
            if any(
                size % length == 0 for one in self._tables for size in one for length in lengths
            ):
                raise MismatchError("it holds a table with an entry for each box")
        for rows in dict.fromkeys([full, *(_resized(layout, *one) for one in _OTHER_SIZES)]):
            if rows != self.rows:
                try:
                    self._agree(rows, scenes.crowd, 1)
                except InputError:
                    continue  # What the original cannot run, it cannot disagree on.

    def _check_diagonal(self) -> None:
        """Subgraphs often fail on equal boxes, but one that masks a box's own pair means it."""
        shared, n, _ = self.rows.counts
        boxes = np.tile(scenes.crowd(self._rng, 1)[0], (shared, n, 1))
        got = self._run(self.probe.box_feeds(self.layout, self.rows, boxes, boxes))[self.result]
        if not np.allclose(got, got.flat[0], atol=_NOTABLE, equal_nan=True):
            raise MismatchError("it treats the pair of a box with itself apart")

    def _departures(self, *seen: Pairs) -> list[str]:
        runs = min(math.ceil(30 / partners(self.layout, self.rows)), _MOST_RUNS)
        drawn = (arrange(self.layout, self.rows, scenes.degenerate, self._rng) for _ in range(runs))
        seen += tuple(self._pairs(self.rows, a, b, complete=False) for a, b in drawn)
        a, b, got = map(np.concatenate, zip(*seen, strict=True))
        error = np.nan_to_num(np.abs(got - MEASURES[self.layout.measure](a, b)), nan=1.0)
        both = np.stack([a, b])
        short, long = both[..., 2:4].min(axis=(0, 2)), both[..., 2:4].max(axis=(0, 2))
        # Thin and far boxes lose digits in any float32 subgraph, which is no news.
        ordinary = (long < 6 * short) & (np.abs(both[..., :2]).max(axis=(0, 2)) < 5 * long)
        in_pixels, parallel = short >= scenes.PIXELS[0], a[:, 4] == b[:, 4]

        usual = error[ordinary & in_pixels & ~parallel].max(initial=0)
        notes = [f"the two differ by up to {usual:.1g} on ordinary boxes"]
        notable = ordinary & (error > max(_NOTABLE, 2 * usual))
        if self.epsilon and (spoilt := short[notable & ~parallel]).size:
            notes.append(
                f"the subgraph's epsilon of {self.epsilon:.2g} distorts boxes with a side under "
                f"about {spoilt.max():.1g}, and the op has none"
            )
        if (errors := error[notable & in_pixels & parallel]).size:
            notes.append(f"the subgraph errs by up to {errors.max():.1g} where edges are parallel")
        return notes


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
