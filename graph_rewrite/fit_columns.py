"""Tells boxes, scores and extras apart by how the model's own decode treats them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from boxforge.graph_rewrite import table as forms
from boxforge.graph_rewrite.decode_probe import DecodeProbe, Responses, differs
from boxforge.graph_rewrite.node_kinds import BOUNDING, UndecodedError, UnrecognisedError
from boxforge.graph_rewrite.table import Columns

#: Boxes whose places differ by less over half of the image are normalised.
_NORMALISED_REACH = 2
#: An angle spans a quarter of a turn at least.
_SCORE_LIKE_SPAN = 1.5
_SPANS_IN_DEGREES = (90, 180, 360)


class ColumnReader:
    def __init__(self, probe: DecodeProbe, longer_side: int) -> None:
        self._probe, self._longer_side = probe, longer_side
        height, width = grid = probe.finest
        level = probe.level(grid)
        if min(grid) < 2 or probe.rows_of_cell(grid, 0, 1)[:1].tolist() != [level.rows[0, 1]]:
            raise UndecodedError("its outputs do not follow the cells of its finest maps")
        cells = np.nan_to_num(probe.flat[level.rows[0]].reshape(height, width, -1))
        self._typical = np.median(cells, axis=(0, 1))
        # Mirrored cells are clipped alike at the image's edges, and medians overlook single ones.
        across = np.median((cells[:, ::-1] - cells)[:, : width // 2], axis=(0, 1))
        down = np.median((cells[::-1] - cells)[: height // 2], axis=(0, 1))
        self._moves = np.maximum(across, down)
        moving = self._moves > max(1e-3 * self._moves.max(), 1e-5)
        #: For each column, the axis along which it grows with the cell, or a dot.
        self._axes = "".join(np.where(moving, np.where(across > down, "x", "y"), "."))
        if not {"x", "y"} <= set(self._axes):
            raise UndecodedError("its outputs do not place the boxes in the image")
        self._responses: Responses = probe.responses(level)
        self._changes = differs(self._responses.after, self._responses.before)
        self._wild = probe.run(probe.random_maps(16))[0]
        self._low, self._high = self._wild.min(axis=0), self._wild.max(axis=0)

    def is_unit(self, column: int) -> bool:
        """Whether it stays within 0 and 1, whatever the maps hold."""
        return self._low[column] >= -1e-6 and self._high[column] <= 1 + 1e-6

    def box_guesses(self, scores: Sequence[int] = ()) -> Iterator[Columns]:
        """Upright readings without classes, the likeliest first."""
        free = [column for column in range(len(self._axes)) if column not in scores]
        groups = [free[first : first + 4] for first in range(len(free) - 3)]
        placed = [column for column in free if self._axes[column] != "."]
        if len(placed) in (2, 4):
            groups.append((placed + [column for column in free if column not in placed])[:4])
        for group in dict.fromkeys(map(tuple, groups)):
            xs, ys, sizes = ([one for one in group if self._axes[one] == axis] for axis in "xy.")
            if len(xs) == len(ys) == 2:
                xs, ys = (sorted(one, key=self._typical.__getitem__) for one in (xs, ys))
                box: tuple[int, ...] = xs[0], ys[0], xs[1], ys[1]
                candidates: list[tuple[str, ...]] = [forms.CORNER_FORM]
                if not self._are_corners(box):
                    continue
            elif len(xs) == len(ys) == 1 and len(sizes) == 2 and sizes == list(group[2:]):
                box = (xs[0], ys[0], *(sizes if xs[0] < ys[0] else sizes[::-1]))
                candidates = [forms.CENTRE_FORM, forms.TOP_LEFT_FORM]
                if abs(np.mean(self._shifts_per_width(box)) + 0.5) < 0.1:
                    candidates.reverse()
            else:
                continue
            normalised = np.abs(self._moves[list(box)]).max() < _NORMALISED_REACH
            for form in candidates:
                yield Columns(form, box, (), pixels_per_unit=self._longer_side if normalised else 1)

    def read_outputs(self, on_black: np.ndarray) -> tuple[Columns, list[str]]:
        """A raw model's columns, and what was assumed. `on_black` is a black image's table."""
        columns = next(self.box_guesses(), None)
        if columns is None:
            raise UnrecognisedError("no four of its output columns behave like a box")
        free = [one for one in range(len(self._axes)) if one not in columns.box]
        unit = [one for one in free if self.is_unit(one) and self._low[one] < self._high[one]]
        if not unit:
            raise UndecodedError("its outputs hold boxes, but no scores from 0 to 1")
        # Keypoints have confidences too, but those follow their own x and y.
        points = [one for one in free if self._axes[one] != "." and not self.is_unit(one)]
        stop = min((one for one in points if one > unit[0]), default=len(self._axes))
        scores, assumed = [one for one in unit if one < stop], []
        if (objectness := self._objectness(scores, columns)) is not None:
            scores.remove(objectness)
            assumed.append(f"column {objectness} is objectness, which multiplies the class scores")
        classes: list[int | None] = list(scores)
        if objectness is None and np.allclose(self._wild[:, scores].sum(axis=1), 1, atol=1e-3):
            label = int(on_black[:, scores].mean(axis=0).argmax())
            if len(scores) > 1 and label in (0, len(scores) - 1):
                classes[label] = None
                assumed.append(f"class {label}, which a black image scores best in, is background")
        rest = [one for one in free if one not in (*scores, objectness)]
        columns = replace(
            columns, classes=tuple(classes), objectness=objectness, extras=tuple(rest)
        )
        for column in rest:
            low, high = self._low[column], self._high[column]
            like_a_score = 0 < high - low < _SCORE_LIKE_SPAN or (low >= -1 and 0.99 < high <= 1)
            if like_a_score and self._axes[column] == "." and not self.is_unit(column):
                raise UnrecognisedError(
                    f"output column {column} is like a score, but runs from {low:.3g} to {high:.3g}"
                )
        if len(rest) == 1 and columns.form == forms.CENTRE_FORM:
            columns = self.with_angle(columns, rest[0])
            if not self.turns_boxes:
                unit_name = "radians" if columns.radians_per_unit == 1 else "degrees"
                assumed.append(f"column {rest[0]} is the angle in {unit_name}, from x toward y")
        elif self.turns_boxes:
            raise UnrecognisedError("its decode turns boxes, but no one column is their angle")
        return columns, assumed

    @property
    def turns_boxes(self) -> bool:
        return any(node.op in ("Sin", "Cos") for node in self._probe.span.nodes)

    def with_angle(self, columns: Columns, angle: int) -> Columns:
        span = np.ptp(self._wild[:, angle])
        in_degrees = any(abs(span - degrees) < 0.01 for degrees in _SPANS_IN_DEGREES)
        return replace(
            columns,
            form=forms.ROTATED_FORM,
            box=(*columns.box, angle),
            extras=tuple(one for one in columns.extras if one != angle),
            radians_per_unit=np.pi / 180 if in_degrees else 1.0,
        )

    def _are_corners(self, box: Sequence[int]) -> bool:
        """They move together, unless one is clipped. Two keypoints would also lie together."""
        first, second = self._moves[list(box)].reshape(2, 2)
        clips = any(node.op in BOUNDING for node in self._probe.span.nodes)
        together = np.allclose(first, second, rtol=0.5 if clips else 1e-3)
        return together and self._typical[box[0]] != self._typical[box[2]]

    def _shifts_per_width(self, box: Sequence[int]) -> tuple[float, float]:
        """The least and the most that x moves as one channel widens the box."""
        moves = (self._responses.after - self._responses.before)[self._changes[:, box[2]]]
        ratios = moves[:, box[0]] / moves[:, box[2]]
        return (ratios.min(), ratios.max()) if len(ratios) else (0.0, 0.0)

    def _objectness(self, scores: list[int], columns: Columns) -> int | None:
        """It has a map of its own, or it leads the classes in one map with centres and sizes."""
        channels, changes = self._responses.channels, self._changes
        if len(scores) < 2:
            return None
        for column in (scores[0], scores[-1]):
            others = [one for one in scores if one != column]
            own, theirs = changes[:, column], changes[:, others].any(axis=1)
            if own.sum() != 1 or (own & theirs).any():
                continue
            own_map = channels[own.argmax()][0]
            if own_map not in {channels[index][0] for index in np.flatnonzero(theirs)}:
                return column if len(others) > 1 or self._codes_offsets(columns) else None
            box_maps = {channels[one][0] for one in np.flatnonzero(changes[:, columns.box[0]])}
            if column == scores[0] and own_map in box_maps and self._codes_offsets(columns):
                return column
        return None

    def _codes_offsets(self, columns: Columns) -> bool:
        """Whether a channel moves the box and leaves its size, as no distance to a side does."""
        place, size = self._changes[:, columns.box[:2]], self._changes[:, columns.box[2:]]
        if columns.form == forms.CORNER_FORM:
            moves = (self._responses.after - self._responses.before)[:, columns.box]
            size = np.abs(moves[:, 2:] - moves[:, :2]) > 0.01 * np.abs(moves).max(axis=1)[:, None]
        return bool((place.any(axis=1) & ~size.any(axis=1)).any())
