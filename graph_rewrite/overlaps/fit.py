"""Finds which tensors behind a cut look like an overlap, and which column plays which role."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from boxforge._util.types import Tensors
from boxforge.graph_rewrite.overlaps.layout import (
    MEASURES,
    QUANTITIES,
    BoxColumn,
    BoxList,
    BoxTensor,
    OverlapLayout,
    PairAxes,
    as_overlap,
    group_axes,
)
from boxforge.graph_rewrite.overlaps.probe import CutProbe, overlapping_tables, runner
from boxforge.models import with_outputs

#: Radians for each unit of an angle: radians, degrees, and half, whole and quarter turns.
_UNITS = (1.0, math.pi / 180, math.pi, 2 * math.pi, math.pi / 2)
#: Loose, so that a near miss reaches the proof and is named there.
_CLOSE = 2e-3
_STEP = 2.0
_PAIRS = 6
_FEW_SPLITS = 8

Columns = tuple[BoxColumn, ...]


def fit(
    probe: CutProbe,
    sources: Sequence[BoxTensor],
    shapes: dict[str, tuple[int, ...]],
    angles: Sequence[str],
) -> dict[str, OverlapLayout] | None:
    """By tensor. None if no tensor even has the size and the inputs of an overlap."""
    lists = [source.rows for source in sources]
    sizes = {math.prod(rows.sizes) for a in lists for b in lists for rows in _pairings(a, b)}
    names = [name for name, shape in shapes.items() if math.prod(shape) in sizes]
    if not names:
        return None
    scenes = _Scenes(probe, sources, names, angles)
    groups: dict[tuple[Columns, int], list[str]] = {}
    influences = scenes.influences()
    for name, columns in influences.items():
        if len(columns) in (5, 10):
            groups.setdefault((columns, math.prod(shapes[name])), []).append(name)
    found: dict[str, OverlapLayout] = {}
    for (columns, _), members in groups.items():
        found |= _fit_group(scenes, columns, {name: shapes[name] for name in members})
    return found if any(len(columns) >= 5 for columns in influences.values()) else None


class _Scenes:
    """A few runs on overlapping boxes, and what each column changes in them."""

    def __init__(
        self,
        probe: CutProbe,
        sources: Sequence[BoxTensor],
        names: Sequence[str],
        angles: Sequence[str],
    ) -> None:
        run = runner(with_outputs(probe.model, [*names, *angles]))
        self._run = lambda tables: run(probe.feeds(sources, tables))
        self._sources, self._angles = sources, angles
        rng = np.random.default_rng(0)
        count = 1 if min(math.prod(source.rows) for source in sources) >= _PAIRS else _PAIRS
        self.tables = [overlapping_tables(sources, rng) for _ in range(count)]
        self.values = [self._run(tables) for tables in self.tables]
        self._names = [name for name in names if self.values[0][name].dtype.kind == "f"]
        #: For the columns that reach a Sin or Cos: by how much they are multiplied.
        self.slopes: dict[BoxColumn, float] = {}

    def influences(self) -> dict[str, Columns]:
        found: dict[str, list[BoxColumn]] = {name: [] for name in self._names}
        base = self.values[0]
        for source in self._sources:
            for position in range(source.width):
                # Unevenly, as moving all boxes alike changes no overlap among them.
                table = self.tables[0][source.name].copy()
                table.reshape(-1, source.width)[::2, position] += _STEP
                moved = self._run(self.tables[0] | {source.name: table})
                for name in self._names:
                    if moved[name].tobytes() != base[name].tobytes():
                        found[name].append(BoxColumn(source, position))
                changes = [
                    np.abs(moved[name] - base[name]).max(initial=0)
                    for name in self._angles
                    if moved[name].shape == base[name].shape
                ]
                if slope := float(max(changes, default=0)) / _STEP:
                    units = (*_UNITS, *(2 * unit for unit in _UNITS))
                    near = (unit for unit in units if math.isclose(unit, slope, rel_tol=2e-5))
                    self.slopes[BoxColumn(source, position)] = next(near, slope)
        return {name: tuple(columns) for name, columns in found.items()}

    def rows_of(self, columns: Columns, picks: np.ndarray) -> np.ndarray:
        """[scene x pick, column]."""
        return np.concatenate(
            [
                np.stack(
                    [tables[source.name][..., at].ravel()[picks] for source, at in columns], axis=1
                )
                for tables in self.tables
            ]
        )


class _Guesses(NamedTuple):
    """For each guess and side, five columns' places in `columns`, and their factors."""

    columns: tuple[Columns, Columns]
    orders: np.ndarray
    factors: np.ndarray

    def side(self, guess: int, side: int) -> BoxList:
        columns = tuple(self.columns[side][at] for at in self.orders[guess, side])
        return BoxList(columns, tuple(self.factors[guess, side].tolist()))


def _pairings(a: tuple[int, ...], b: tuple[int, ...]) -> Iterator[PairAxes]:
    for shared in range(min(len(a), len(b)) + 1):
        if a[:shared] == b[:shared]:
            yield PairAxes(a[:shared], a[shared:], b[shared:])


def _fit_group(
    scenes: _Scenes, columns: Columns, shapes: dict[str, tuple[int, ...]]
) -> dict[str, OverlapLayout]:
    size = math.prod(next(iter(shapes.values())))
    splits = list(_splits(columns, scenes.slopes))
    for alike in (True, False) if len(splits) <= _FEW_SPLITS and len(columns) > 5 else (True,):
        for first, second in splits:
            for rows in _pairings(first[0].source.rows, second[0].source.rows):
                is_mirror = not rows.a and not rows.b and columns[0] in second
                if math.prod(rows.sizes) == size and not is_mirror:
                    guesses = _guesses(first, second, scenes.slopes, alike)
                    if found := _matches(scenes, guesses, rows, shapes):
                        return found
    return {}


def _splits(columns: Columns, slopes: dict[BoxColumn, float]) -> Iterator[tuple[Columns, Columns]]:
    """The ways to deal the columns to the two sides."""
    if len(columns) == 5:
        if len({column.source.rows for column in columns}) == 1:
            yield columns, columns
        return
    for first in itertools.combinations(columns, 5):
        second = tuple(column for column in columns if column not in first)
        names = [{column.source.name for column in side} for side in (first, second)]
        one_table = len(names[0] | names[1]) == 1 and first in (columns[:5], columns[5:])
        if (one_table or not names[0] & names[1]) and all(
            len({column.source.rows for column in side}) == 1
            and sum(column in slopes for column in side) <= 1
            for side in (first, second)
        ):
            yield first, second


def _guesses(
    first: Columns, second: Columns, slopes: dict[BoxColumn, float], alike: bool
) -> _Guesses:
    """The plainest first. Unless `alike`, the two sides order their columns differently."""

    def orders(side: Columns) -> list[tuple[int, ...]]:
        angles = [at for at in range(5) if side[at] in slopes] or range(4, -1 if alike else 3, -1)
        return [
            (*rest, angle)
            for angle in angles
            for rest in itertools.permutations(at for at in range(5) if at != angle)
        ]

    both = orders(first), orders(second)
    pairs = np.array(list(zip(*both, strict=False) if alike else itertools.product(*both)))
    seen = [max(slopes.get(column, 0) for column in side) or 1.0 for side in (first, second)]
    # A covariance may take the sine of twice the angle.
    units = [(seen[0], seen[1]), (seen[0] / 2, seen[1] / 2)]
    units += [(unit, unit) for unit in _UNITS[:2] if alike]
    factors = np.array(
        [
            [[1, 1, size, size, sign * turn] for turn in unit]
            for size in (1, 2)
            for unit in dict.fromkeys(units)
            for sign in ((1, -1) if alike else (1,))
        ]
    )
    return _Guesses(
        (first, second), pairs.repeat(len(factors), axis=0), np.tile(factors, (len(pairs), 1, 1))
    )


def _matches(
    scenes: _Scenes, guesses: _Guesses, rows: PairAxes, shapes: dict[str, tuple[int, ...]]
) -> dict[str, OverlapLayout]:
    counts = rows.counts
    places = np.random.default_rng(0).integers(math.prod(counts), size=64)
    image, i, j = np.unravel_index(places, counts)
    if guesses.columns[0] == guesses.columns[1]:
        image, i, j = (index[i != j] for index in (image, i, j))
    image, i, j = (index[: _PAIRS // len(scenes.tables)] for index in (image, i, j))
    a, b = (
        scenes.rows_of(guesses.columns[side], image * counts[1 + side] + row)[
            :, guesses.orders[:, side]
        ]
        * guesses.factors[:, side]
        for side, row in enumerate((i, j))
    )
    # One pair weeds out most guesses.
    first = {name: measure(a[0], b[0]) for name, measure in MEASURES.items()}
    found = {}
    for name, shape in shapes.items():
        axes = group_axes(rows.sizes, shape)
        values = _picked(scenes.values, name, counts, (image, i, j))
        if axes is None or values is None or not (values > 0).all():
            continue
        for measure, form in QUANTITIES:
            actual = as_overlap(form, values[:1], a[0], b[0])
            if (left := np.flatnonzero(np.abs(actual - first[measure]) < _CLOSE)).size:
                boxes = a[:, left], b[:, left]
                actual = as_overlap(form, values[:, None], *boxes)
                errors = np.abs(actual - MEASURES[measure](*boxes)).max(axis=0)
                if errors.min() < _CLOSE:
                    best = int(left[np.argmax(errors <= errors.min() + 1e-7)])
                    sides = guesses.side(best, 0), guesses.side(best, 1)
                    found[name] = OverlapLayout(*sides, len(rows.shared), axes, measure, form)
    return found


def _picked(
    runs: Sequence[Tensors], name: str, counts: tuple[int, ...], picks: tuple[np.ndarray, ...]
) -> np.ndarray | None:
    if any(run[name].size != math.prod(counts) for run in runs):
        return None
    return np.concatenate([run[name].reshape(counts)[picks] for run in runs])
