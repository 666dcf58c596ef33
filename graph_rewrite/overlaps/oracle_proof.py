"""Compares a tensor with the oracle on fresh boxes, and tells the user how far it is."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from boxforge.errors import InputError
from boxforge.graph.constants import stored
from boxforge.graph.io.weights import values_of
from boxforge.graph.query import walk
from boxforge.graph.trials import mismatches
from boxforge.graph_rewrite.overlaps import box_pairs
from boxforge.graph_rewrite.overlaps.layout import (
    MEASURES,
    BoxTensor,
    OverlapLayout,
    PairAxes,
    as_overlap,
)
from boxforge.graph_rewrite.overlaps.probe import CutProbe, runner
from boxforge.models import with_outputs

#: A constant up to this size guards against rounding; it is no rule.
TINY = 1.001e-4
#: A difference of this size is worth telling.
_NOTABLE = 1e-3
#: The most that counts as an epsilon where it is added to the overlap itself.
_TINY_SHARE = 1.001e-5
_ROUNDING = float(np.finfo(np.float32).eps)
_PAIRS, _MOST_RUNS, _MOST_CHECKED = 900, 300, 20_000
#: The proof has longer lists than this, so it sees any limit up to here on the number of boxes.
LONGEST_SEEN = 64
#: Batch, N and M.
_OTHER_SIZES = (1, 1, 1), (2, 2, 2), (1, 67, 3), (1, 1, 67), (67, 2, 1), (5, 0, 3), (1, 3, 0)

Draw = Callable[[np.random.Generator, int], box_pairs.Pair]


class _Pairs(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    #: The overlap that the subgraph gave.
    actual: np.ndarray


class MismatchError(Exception):
    """Why a subgraph stays."""


def arrange(
    layout: OverlapLayout, rows: PairAxes, draw: Draw, rng: np.random.Generator, runs: int = 1
) -> list[box_pairs.Pair]:
    """For each run, both sides as [shared, own, 5]. Partners share a row, or follow each other."""
    shared, n, m = rows.counts
    most = max(n, m)
    a, b = (boxes.reshape(runs, shared, most, 5) for boxes in draw(rng, runs * shared * most))
    if layout.is_with_itself:
        a[:, :, 1::2] = b[:, :, :-1:2]
        return [(boxes, boxes) for boxes in a]
    return list(zip(a[:, :, :n], b[:, :, :m], strict=True))


def partners(layout: OverlapLayout, rows: PairAxes) -> int:
    shared, n, m = rows.counts
    return max(shared * min(n, m) // (2 if layout.is_with_itself else 1), 1)


class OverlapProof:
    def __init__(self, probe: CutProbe, result: str, layout: OverlapLayout) -> None:
        self.probe, self.result, self.layout = probe, result, layout
        self._run = runner(with_outputs(probe.model, [result]))
        self._rng = np.random.default_rng(1)
        sizes = (np.abs(values) for values in _constants(probe.nodes) if values.dtype.kind == "f")
        self.epsilon = float(max((size[size <= TINY].max(initial=0) for size in sizes), default=0))
        # Sizes that give many pairs a run, as far as the axes are free.
        self.rows = _resized(layout, *((30, 0, 0) if layout.is_aligned else (2, 13, 17)))
        try:
            self.dtype = self._result_type()
        except InputError:
            self.rows = layout.rows
            self.dtype = self._result_type()

    def check(self) -> list[str]:
        """Returns the departures of the subgraph from the op, or raises MismatchError."""
        self._agree(self.rows, box_pairs.crowd, 1)
        pixels = self._agree(self.rows, box_pairs.varied, _PAIRS)
        tiny = functools.partial(box_pairs.varied, sides=box_pairs.NORMALISED)
        small = self._agree(self.rows, tiny, _PAIRS // 3)
        self._check_sizes()
        seen = _joined([pixels, small, self._sample(box_pairs.degenerate)])
        without_area = self._sample(box_pairs.without_area)
        return _departures(seen, without_area, self.layout.measure, self.epsilon)

    def _result_type(self) -> np.dtype:
        a, b = arrange(self.layout, self.rows, box_pairs.crowd, self._rng)[0]
        return self._values(self.rows, a, b).dtype

    def _values(self, rows: PairAxes, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._run(self.probe.box_feeds(self.layout, rows, a, b))[self.result]

    def _pairs(self, rows: PairAxes, a: np.ndarray, b: np.ndarray, complete: bool) -> _Pairs:
        actual = self._values(rows, a, b)
        shape = self.layout.result_shape(rows)
        # A Loop that never runs does not know the other axes of its empty result.
        if actual.shape != shape and (actual.size or math.prod(shape)):
            raise MismatchError(f"it has shape {list(actual.shape)} where {list(shape)} is due")
        shared, n, m = rows.counts
        most = _MOST_CHECKED if complete else 200
        picks = np.arange(actual.size)
        if actual.size > most:
            image, row = np.divmod(np.arange(shared * min(n, m)), min(n, m))
            partner = np.minimum(row ^ 1, m - 1) if self.layout.is_with_itself else row
            others = np.random.default_rng(0).integers(actual.size, size=most)
            picks = np.concatenate([((image * n + row) * m + partner)[:_MOST_CHECKED], others])
        image, i, j = np.unravel_index(picks, rows.counts) if actual.size else (picks,) * 3
        if self.layout.is_with_itself:
            picks, image, i, j = (index[i != j] for index in (picks, image, i, j))
        first, second = a[image, i], b[image, j]
        return _Pairs(
            first, second, as_overlap(self.layout.form, actual.ravel()[picks], first, second)
        )

    def _agree(self, rows: PairAxes, draw: Draw, count: int) -> _Pairs:
        runs = min(math.ceil(count / partners(self.layout, rows)), _MOST_RUNS)
        drawn = arrange(self.layout, rows, draw, self._rng, runs)
        complete = draw is box_pairs.crowd
        each = [self._pairs(rows, a, b, complete) for a, b in drawn]
        pairs = _joined(each)
        failed = self._faults(pairs).reshape(runs, -1)
        for run in np.flatnonzero(failed.any(axis=1)):
            # A vertex that lands on an edge upsets many subgraphs. That accident goes away when
            # the boxes move a little, and a clip, gate or wrong formula does not.
            lasting = failed[run]
            for _ in range(2):
                a, b = (box_pairs.nudged(self._rng, boxes, 5e-4) for boxes in drawn[run])
                b = a if self.layout.is_with_itself else b
                lasting = lasting & self._faults(self._pairs(rows, a, b, complete))
            accidents = failed[run] & (each[run].a[:, 4] != each[run].b[:, 4])
            if lasting.any() or accidents.sum() > 3 + accidents.size / 100:
                worst = int(np.argmax(lasting if lasting.any() else accidents))
                raise MismatchError(self._example(*(field[worst] for field in each[run])))
        self._check_level(pairs, failed.ravel())
        return _Pairs(*(field[~failed.ravel()] for field in pairs))

    def _check_level(self, pairs: _Pairs, failed: np.ndarray) -> None:
        """Moving the boxes also parts equal angles and centres, so a gate on those needs this."""
        overlapping = MEASURES[self.layout.measure](pairs.a, pairs.b) > 0.01
        for columns in (slice(0, 2), slice(4, 5)):
            level = (pairs.a[:, columns] == pairs.b[:, columns]).all(axis=1) & overlapping
            wrong = level & failed & np.isfinite(pairs.actual)
            if wrong.sum() > max(2, level.sum() * 0.8):
                raise MismatchError(self._example(*(field[np.argmax(wrong)] for field in pairs)))

    def _example(self, a: np.ndarray, b: np.ndarray, actual: np.ndarray) -> str:
        boxes = " and ".join("(" + ", ".join(f"{v:.5g}" for v in box) + ")" for box in (a, b))
        expected = float(MEASURES[self.layout.measure](a[None], b[None])[0])
        return f"for {boxes} it gives an overlap of {actual:.6g}, not {expected:.6g}"

    def _faults(self, pairs: _Pairs) -> np.ndarray:
        return _beyond_rounding(pairs, self.layout.measure, self.epsilon, self.dtype)

    def _check_sizes(self) -> None:
        layout = self.layout
        full = layout.split(*(_full_rows(side.lead) for side in (layout.a, layout.b)))
        self._check_places(self.rows)
        for rows in dict.fromkeys([full, *(_resized(layout, *sizes) for sizes in _OTHER_SIZES)]):
            # What the original cannot run, it cannot disagree on.
            with contextlib.suppress(InputError):
                self._agree(rows, box_pairs.crowd, 1)
                if rows == full:
                    self._check_places(rows)

    def _check_places(self, rows: PairAxes) -> None:
        """One pair in every place: this covers a diagonal, and a matrix too large to check."""
        shared, n, m = rows.counts
        first, second = box_pairs.crowd(self._rng, 1)
        a, b = np.tile(first, (shared, n, 1)), np.tile(second, (shared, m, 1))
        b = a if self.layout.is_with_itself else b
        actual = self._values(rows, a, b)
        if not np.allclose(actual, actual.flat[0], atol=_NOTABLE, equal_nan=True):
            raise MismatchError("it treats some places in the result apart, such as the diagonal")

    def _sample(self, draw: Draw) -> _Pairs:
        runs = math.ceil(24 / partners(self.layout, self.rows))
        drawn = arrange(self.layout, self.rows, draw, self._rng, runs)
        return _joined(self._pairs(self.rows, a, b, complete=False) for a, b in drawn)


def _full_rows(source: BoxTensor) -> list[int]:
    """A free axis keeps its probed size."""
    return [(source.shape if source.free[at] else source.full_shape)[at] for at in source.row_axes]


def _resized(layout: OverlapLayout, shared: int, n: int, m: int) -> PairAxes:
    def sizes(source: BoxTensor, own: int) -> list[int]:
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


def _constants(nodes: Iterable[gs.Node]) -> Iterator[np.ndarray]:
    """All that the nodes and their bodies store."""
    for node in walk(nodes):
        literals = node.attrs.values() if node.op in ("Constant", "ConstantOfShape") else ()
        for value in (*node.inputs, *literals):
            if not isinstance(value, gs.Variable):
                is_tensor = isinstance(value, gs.Constant)
                yield values_of(stored(value)) if is_tensor else np.asarray(value)


def _joined(each: Iterable[_Pairs]) -> _Pairs:
    return _Pairs(*map(np.concatenate, zip(*each, strict=True)))


@np.errstate(all="ignore")
def _beyond_rounding(pairs: _Pairs, measure: str, epsilon: float, dtype: np.dtype) -> np.ndarray:
    """The pairs that are further off than float32 and the subgraph's own epsilon can explain."""
    a, b, actual = pairs
    expected, both = MEASURES[measure](a, b), np.stack([a, b])
    short, long = both[..., 2:4].min(axis=2), both[..., 2:4].max(axis=2)
    area, shortest = short * long, short.min(axis=0)
    reach = np.abs(both[..., :2]).max(axis=(0, 2)) + long.max(axis=0)
    floor = 4 * min(epsilon, _TINY_SHARE) + float(np.finfo(dtype).eps)
    if measure == "iou":
        # The shoelace formula multiplies coordinates, and subtracts the products.
        rounding = 8 * _ROUNDING * (8 + reach**2 / area.max(axis=0))
        # An epsilon meets lengths, and the cross products of edges that may be near parallel.
        skew = np.maximum(np.abs(np.sin(2 * (a[:, 4] - b[:, 4]))), 1e-6)
        guard = 8 * epsilon * (1 / shortest + 1 / (shortest**2 * skew))
        return mismatches(actual, expected, floor + rounding + guard)
    # A thin box's determinant cancels.
    rounding = 4 * _ROUNDING * (4 + (long / short).max(axis=0) ** 2 + reach / shortest)
    # An epsilon meets variances, determinants, and the product of two determinants.
    least = shortest**2 / 12, (area.min(axis=0) / 12) ** 2, (area.prod(axis=0) / 144) ** 2
    allowed = floor + rounding + 2 * epsilon * sum(1 / term for term in least)
    # Compared before the last square root, which magnifies every error near 1.
    actual = np.where(np.isnan(actual) & ((1 - expected) ** 2 <= allowed), expected, actual)
    return mismatches((1 - actual) * np.abs(1 - actual), (1 - expected) ** 2, allowed)


def _departures(pairs: _Pairs, without_area: _Pairs, measure: str, epsilon: float) -> list[str]:
    a, b, actual = pairs
    error = np.nan_to_num(np.abs(actual - MEASURES[measure](a, b)), nan=1.0)
    both = np.stack([a, b])
    short, long = both[..., 2:4].min(axis=(0, 2)), both[..., 2:4].max(axis=(0, 2))
    # Thin and far boxes lose digits in any float32 subgraph, which is no news.
    ordinary = (long < 6 * short) & (np.abs(both[..., :2]).max(axis=(0, 2)) < 5 * long)
    in_pixels, parallel = short >= box_pairs.PIXELS[0], a[:, 4] == b[:, 4]

    usual = error[ordinary & in_pixels & ~parallel].max(initial=0)
    notes = [f"the two differ by up to {usual:.1g} on ordinary boxes"]
    notable = ordinary & (error > max(_NOTABLE, 2 * usual))
    if epsilon and (spoilt := short[notable & ~parallel]).size:
        notes.append(
            f"the subgraph's epsilon of {epsilon:.2g} distorts boxes with a side under about "
            f"{spoilt.max():.1g}, and the op has none"
        )
    if (errors := error[notable & in_pixels & parallel]).size:
        notes.append(f"the subgraph errs by up to {errors.max():.1g} where edges are parallel")
    if not (np.abs(without_area.actual) <= _NOTABLE).all():
        notes.append("unlike the subgraph, the op gives 0 for a zero or negative size")
    return notes
