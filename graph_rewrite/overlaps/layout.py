"""Where the boxes are in a subgraph's inputs, and where the pairs are in its result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from boxforge.oracle.overlap import polygon_iou, prob_iou

MEASURES = {"iou": polygon_iou, "probiou": prob_iou}
#: What a tensor may hold, as (measure, form). A distance is one minus the measure.
QUANTITIES = (
    ("iou", "overlap"),
    ("iou", "distance"),
    ("iou", "area"),
    ("probiou", "overlap"),
    ("probiou", "distance"),
)


@dataclass(frozen=True, eq=False)
class BoxTensor:
    """A tensor that holds one or more columns of a list of boxes."""

    name: str
    dtype: np.dtype
    #: As probed: a long axis is shortened where the subgraph allows it.
    shape: tuple[int, ...]
    full_shape: tuple[int, ...]
    free: tuple[bool, ...]
    column_axis: int | None = None

    @property
    def width(self) -> int:
        return 1 if self.column_axis is None else self.shape[self.column_axis]

    @property
    def row_axes(self) -> tuple[int, ...]:
        axes = range(len(self.shape))
        return tuple(axis for axis in axes if axis != self.column_axis and self.shape[axis] != 1)

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.row_axes)

    def pack(self, table: np.ndarray) -> np.ndarray:
        """The tensor for a table [*rows, width]."""
        shape = list(self.shape)
        for axis, size in zip(self.row_axes, table.shape, strict=False):
            shape[axis] = size
        if self.column_axis is not None:
            table = np.moveaxis(table, -1, sum(axis < self.column_axis for axis in self.row_axes))
        return np.ascontiguousarray(table, self.dtype).reshape(shape)


class BoxColumn(NamedTuple):
    source: BoxTensor
    position: int


class BoxList(NamedTuple):
    """A list of boxes: cx, cy, w, h and radians are these columns times these factors."""

    columns: tuple[BoxColumn, ...]
    factors: tuple[float, ...]

    @property
    def lead(self) -> BoxTensor:
        return self.columns[0].source

    def describe(self) -> str:
        names = " + ".join(dict.fromkeys(repr(column.source.name) for column in self.columns))
        notes = ["half sizes"] if self.factors[2] != 1 else []
        if (turn := self.factors[4]) < 0:
            notes.append("turning the other way")
        if abs(turn) != 1:
            in_degrees = math.isclose(abs(turn), math.pi / 180)
            notes.append("degrees" if in_degrees else f"angle x {abs(turn):.6g}")
        return f"{names} ({', '.join(notes)})" if notes else names


class PairAxes(NamedTuple):
    """The sizes of the axes that both sides share, and of those that each has to itself."""

    shared: tuple[int, ...]
    a: tuple[int, ...]
    b: tuple[int, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.shared + self.a + self.b

    @property
    def counts(self) -> tuple[int, int, int]:
        return math.prod(self.shared), math.prod(self.a), math.prod(self.b)


@dataclass(frozen=True)
class OverlapLayout:
    a: BoxList
    b: BoxList
    #: How many leading row axes the sides share. Aligned boxes share all.
    shared_axes: int
    #: For each axis of the result, the positions in `PairAxes.sizes` that are flattened into it.
    result_axes: tuple[tuple[int, ...], ...]
    measure: str
    form: str

    @property
    def rows(self) -> PairAxes:
        return self.split(self.a.lead.rows, self.b.lead.rows)

    @property
    def is_aligned(self) -> bool:
        return not self.rows.a and not self.rows.b

    @property
    def is_with_itself(self) -> bool:
        return self.a.columns == self.b.columns

    @property
    def sources(self) -> list[BoxTensor]:
        return list(dict.fromkeys(column.source for column in self.a.columns + self.b.columns))

    @property
    def roots(self) -> list[str]:
        return [source.name for source in self.sources]

    def split(self, a: Sequence[int], b: Sequence[int]) -> PairAxes:
        shared = self.shared_axes
        return PairAxes(tuple(a[:shared]), tuple(a[shared:]), tuple(b[shared:]))

    def result_shape(self, rows: PairAxes) -> tuple[int, ...]:
        return tuple(math.prod(rows.sizes[at] for at in group) for group in self.result_axes)


def group_axes(sizes: Sequence[int], shape: Sequence[int]) -> tuple[tuple[int, ...], ...] | None:
    """Which runs of `sizes` make up the axes of `shape`."""
    groups, taken = [], 0
    for size in shape:
        start = taken
        while math.prod(sizes[start:taken]) < size and taken < len(sizes):
            taken += 1
        if math.prod(sizes[start:taken]) != size:
            return None
        groups.append(tuple(range(start, taken)))
    return tuple(groups) if taken == len(sizes) else None


@np.errstate(all="ignore")
def as_overlap(form: str, values: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The overlap that `values` stand for."""
    values = values.astype(np.float64)
    if form == "area":
        return values / (a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - values)
    return 1 - values if form == "distance" else values
