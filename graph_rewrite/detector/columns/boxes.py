"""Finds the box among the table's columns, by how the model's own decode treats them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from boxforge.graph_rewrite.detector import table as forms
from boxforge.graph_rewrite.detector.heads.probe import DecodeProbe, differs
from boxforge.graph_rewrite.detector.table import Columns
from boxforge.graph_rewrite.detector.tail import Span
from boxforge.graph_rewrite.unrecognised import UndecodedError

#: Boxes whose places differ by less over half of the image are normalised.
_NORMALISED_REACH = 2
_SPANS_IN_DEGREES = (90, 180, 360)


class ColumnReader:
    def __init__(self, probe: DecodeProbe, longer_side: int) -> None:
        span, self.table = probe.span, probe.table
        #: The table for maps of extreme values.
        self.wild = probe.run(probe.random_maps(16))[0]
        self.low, self.high = self.wild.min(axis=0), self.wild.max(axis=0)
        probe = DecodeProbe(
            Span(span.tail, span.starts, span.ends, True), probe.traced, probe.table
        )
        self._probe, self._longer_side = probe, longer_side
        height, width = grid = probe.finest
        level = probe.level(grid)
        if min(grid) < 2 or probe.rows_of_cell(grid, 0, 1)[:1].tolist() != [level.rows[0, 1]]:
            raise UndecodedError("its outputs do not follow the cells of its finest maps")
        self._typical = np.nan_to_num(probe.flat[level.rows[0, 0]])
        # Most columns are scores, alike in all cells but the last. That sways only a tiny grid.
        inner = probe.flat[level.rows[0, :-1]]
        varying = np.flatnonzero((inner != self._typical).any(axis=0) | (height * width < 9))
        varying = np.union1d(varying, [0])  # NumPy takes no median of no columns.
        cells = np.nan_to_num(probe.flat[:, varying][level.rows[0]]).reshape(
            height, width, len(varying)
        )
        self._typical[varying] = np.median(cells, axis=(0, 1))
        # Medians overlook a single odd anchor.
        across, down = np.zeros((2, len(self._typical)), cells.dtype)
        across[varying] = np.median(cells[:, width // 2 :] - cells[:, : -(width // 2)], axis=(0, 1))
        down[varying] = np.median(cells[height // 2 :] - cells[: -(height // 2)], axis=(0, 1))
        self._moves = np.maximum(across, down)
        moving = self._moves > max(1e-3 * self._moves.max(), 1e-5)
        #: For each column, the axis along which it grows with the cell, or a dot.
        self.axes = "".join(np.where(moving, np.where(across > down, "x", "y"), "."))
        if not {"x", "y"} <= set(self.axes):
            raise UndecodedError("its outputs do not place the boxes in the image")
        responses = probe.responses(level)
        #: For each channel, how raising it moves each column, and whether it does.
        self.channels, self.shifts = responses.channels, responses.after - responses.before
        self.changes = differs(responses.after, responses.before)

    def is_unit(self, column: int) -> bool:
        """Whether it stays within 0 and 1, whatever the maps hold."""
        return self.low[column] >= -1e-6 and self.high[column] <= 1 + 1e-6

    def box_guesses(self, scores: Sequence[int] = ()) -> Iterator[Columns]:
        """Upright readings without classes, the likeliest first."""
        free = sorted(set(range(len(self.axes))).difference(scores))
        groups = [free[first : first + 4] for first in range(len(free) - 3)]
        placed = [column for column in free if self.axes[column] != "."]
        if len(placed) in (2, 4):
            groups.append((placed + [column for column in free if column not in placed])[:4])
        for group in dict.fromkeys(map(tuple, groups)):
            xs, ys, sizes = (
                [member for member in group if self.axes[member] == axis] for axis in "xy."
            )
            if len(xs) == len(ys) == 2:
                xs, ys = (sorted(pair, key=self._typical.__getitem__) for pair in (xs, ys))
                box: tuple[int, ...] = xs[0], ys[0], xs[1], ys[1]
                candidates: list[tuple[str, ...]] = [forms.CORNER_FORM]
                if not self._are_corners(box):
                    continue
            elif len(xs) == len(ys) == 1 and len(sizes) == 2 and sizes == list(group[2:]):
                if self._typical[sizes].min() <= 0:
                    continue
                box = (xs[0], ys[0], *(sizes if xs[0] < ys[0] else sizes[::-1]))
                candidates = [forms.CENTRE_FORM, forms.TOP_LEFT_FORM]
                if abs(np.mean(self._shifts_per_width(box)) + 0.5) < 0.1:
                    candidates.reverse()
            else:
                continue
            normalised = np.abs(self._moves[list(box)]).max() < _NORMALISED_REACH
            for form in candidates:
                yield Columns(form, box, (), pixels_per_unit=self._longer_side if normalised else 1)

    @property
    def turns_boxes(self) -> bool:
        return any(node.op in ("Sin", "Cos") for node in self._probe.span.nodes)

    def angle_among(self, rest: Sequence[int], columns: Columns) -> int | None:
        """The one column left beside a centre and a size, or the one that the decode turns by."""
        if columns.form != forms.CENTRE_FORM or not (len(rest) == 1 or self.turns_boxes):
            return None
        if len(rest) == 1:  # An exponential gives a size or a distance.
            return None if self.low[rest[0]] >= 0 and self.high[rest[0]] > 1e6 else rest[0]
        probe = self._probe
        names = [node.inputs[0].name for node in probe.span.nodes if node.op in ("Sin", "Cos")]
        values = probe.span.run(names + probe.table.names, {**probe.traced, **probe.random_maps()})
        angles, table = np.concatenate([values[n].ravel() for n in names]), probe.table.read(values)
        return next((column for column in rest if np.isin(table[..., column], angles).all()), None)

    def with_angle(self, columns: Columns, angle: int) -> Columns:
        span = np.ptp(self.wild[:, angle])
        in_degrees = any(abs(span - degrees) < 0.01 for degrees in _SPANS_IN_DEGREES)
        return replace(
            columns,
            form=forms.ROTATED_FORM,
            box=(*columns.box, angle),
            extras=tuple(column for column in columns.extras if column != angle),
            radians_per_unit=np.pi / 180 if in_degrees else 1.0,
        )

    def _are_corners(self, box: Sequence[int]) -> bool:
        """They move together. Two keypoints would also lie together."""
        first, second = self._moves[list(box)].reshape(2, 2)
        together = np.allclose(first, second, rtol=0.05)
        return together and self._typical[box[0]] != self._typical[box[2]]

    def _shifts_per_width(self, box: Sequence[int]) -> tuple[float, float]:
        """The least and the most that x moves as one channel widens the box."""
        moves = self.shifts[self.changes[:, box[2]]]
        ratios = moves[:, box[0]] / moves[:, box[2]]
        return (ratios.min(), ratios.max()) if len(ratios) else (0.0, 0.0)
