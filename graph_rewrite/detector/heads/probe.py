"""Shakes the head maps, and watches which anchors and columns of the table answer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from boxforge._util.types import Arrays
from boxforge.graph_rewrite.detector.table import AnchorTable
from boxforge.graph_rewrite.detector.tail import Span
from boxforge.graph_rewrite.unrecognised import UnrecognisedError

Grid = tuple[int, ...]
#: The exponential of this, times any anchor, is still a float32.
_LARGEST_LOGIT = 60


@dataclass(frozen=True)
class Level:
    grid: Grid
    maps: tuple[str, ...]
    #: [slots, cells]: each anchor's row in the table.
    rows: np.ndarray


@dataclass(frozen=True)
class Responses:
    """The row of a cell's first anchor, before and after each of its channels is raised."""

    channels: list[tuple[str, int]]
    before: np.ndarray
    after: np.ndarray


class DecodeProbe:
    def __init__(self, span: Span, traced: Arrays, table: AnchorTable) -> None:
        self.span, self.traced, self.table = span, traced, table
        self.rng = np.random.default_rng(0)
        shapes = {name: traced[name].shape for name in span.starts}
        if any(len(shape) != 4 or traced[name].dtype != "f4" for name, shape in shapes.items()):
            raise UnrecognisedError(f"its last layers give {shown(shapes.values())}, not maps")
        #: The maps of each grid, the finest first.
        self.grids = {
            grid: tuple(name for name, shape in shapes.items() if shape[2:] == grid)
            for grid in sorted({shape[2:] for shape in shapes.values()}, key=np.prod, reverse=True)
        }
        self.finest = next(iter(self.grids))

    def run(self, maps: Arrays) -> np.ndarray:
        return self.table.read(self.span.run(self.table.names, {**self.traced, **maps}))

    def random_maps(self, spread: float = 1.0) -> dict[str, np.ndarray]:
        def noise(shape: Sequence[int]) -> np.ndarray:
            values = self.rng.standard_normal(shape, np.float32)
            values *= np.float32(spread)
            return values.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT, out=values)

        return {name: noise(self.traced[name].shape) for name in self.span.starts}

    @cached_property
    def _flat_maps(self) -> dict[str, np.ndarray]:
        maps = {name: np.ones_like(self.traced[name]) for name in self.span.starts}
        # One extreme cell fixes the range of a decode that quantises at run time.
        for name in self.grids[self.finest]:
            maps[name][0, :, -1, -1] = np.resize([30] + [-30] * 6, maps[name].shape[1])
        return maps

    @cached_property
    def flat(self) -> np.ndarray:
        """The table when all cells are alike, so that only their places differ."""
        return self.run(self._flat_maps)[0]

    def rows_of_cell(self, grid: Grid, row: int, column: int) -> np.ndarray:
        maps = self._copies(grid)
        for array in maps.values():
            array[0, :, row, column] += self.rng.uniform(-2, 2, array.shape[1])
        table = self.run(self._flat_maps | maps)[0]
        rows = np.flatnonzero((table != self.flat).any(axis=1))
        return rows[differs(table[rows], self.flat[rows]).any(axis=1)]

    def level(self, grid: Grid) -> Level:
        """Takes the cells to be in reading order, with each one's anchors together or apart."""
        first, cells = self.rows_of_cell(grid, 0, 0), int(np.prod(grid))
        together = len(first) > 1 and first[1] - first[0] == 1
        rows = first[:, None] + np.arange(cells) * (len(first) if together else 1)
        if not len(first) or rows.max() >= len(self.flat):
            raise UnrecognisedError(
                f"the cells of its {grid[1]}x{grid[0]} maps are not its anchors"
            )
        return Level(grid, self.grids[grid], rows)

    def responses(self, level: Level) -> Responses:
        slots, cells = level.rows.shape
        channels = [(n, k) for n in level.maps for k in range(self.traced[n].shape[1] // slots)]
        at_once, before, after = max(cells - 1, 1), [], []
        for first in range(0, len(channels), at_once):
            maps, some = self._copies(level.grid), channels[first : first + at_once]
            for cell, (name, channel) in enumerate(some):
                maps[name][0, channel].flat[cell] += 1.5
            rows = level.rows[0, : len(some)]
            before.append(self.flat[rows])
            after.append(self.run(self._flat_maps | maps)[0, rows])
        if not channels:
            raise UnrecognisedError("its maps have fewer channels than anchors in a cell")
        return Responses(channels, np.concatenate(before), np.concatenate(after))

    def _copies(self, grid: Grid) -> dict[str, np.ndarray]:
        return {name: self._flat_maps[name].copy() for name in self.grids[grid]}


def differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Beyond rounding, which may depend on where a value lies in a vector."""
    with np.errstate(invalid="ignore"):
        return np.abs(first - second) > 1e-6 * (np.abs(second) + 1)


def shown(shapes: Iterable[Sequence[int]]) -> str:
    listed = ["x".join(map(str, shape)) for shape in shapes]
    return ", ".join(listed[:6]) + (f" and {len(listed) - 6} more" if len(listed) > 6 else "")
