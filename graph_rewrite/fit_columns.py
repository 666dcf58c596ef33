"""Tells boxes, scores and extras apart by how the model's own decode treats them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from boxforge.graph_rewrite import table as forms
from boxforge.graph_rewrite.decode_probe import DecodeProbe, Responses, differs
from boxforge.graph_rewrite.node_kinds import UndecodedError, UnrecognisedError
from boxforge.graph_rewrite.table import Columns
from boxforge.graph_rewrite.tail import Span

#: Boxes whose places differ by less over half of the image are normalised.
_NORMALISED_REACH = 2
#: An angle spans a quarter of a turn at least.
_SCORE_LIKE_SPAN = 1.5
_SPANS_IN_DEGREES = (90, 180, 360)


class ColumnReader:
    def __init__(self, probe: DecodeProbe, longer_side: int) -> None:
        span = probe.span
        self._wild = probe.run(probe.random_maps(16))[0]
        self._low, self._high = self._wild.min(axis=0), self._wild.max(axis=0)
        probe = DecodeProbe(Span(span.tail, span.starts, span.ends, True), probe.blank, probe.table)
        self._probe, self._longer_side = probe, longer_side
        height, width = grid = probe.finest
        level = probe.level(grid)
        if min(grid) < 2 or probe.rows_of_cell(grid, 0, 1)[:1].tolist() != [level.rows[0, 1]]:
            raise UndecodedError("its outputs do not follow the cells of its finest maps")
        cells = np.nan_to_num(probe.flat[level.rows[0]].reshape(height, width, -1))
        self._typical = np.median(cells, axis=(0, 1))
        # Medians overlook a single odd anchor.
        across = np.median(cells[:, width // 2 :] - cells[:, : -(width // 2)], axis=(0, 1))
        down = np.median(cells[height // 2 :] - cells[: -(height // 2)], axis=(0, 1))
        self._moves = np.maximum(across, down)
        moving = self._moves > max(1e-3 * self._moves.max(), 1e-5)
        #: For each column, the axis along which it grows with the cell, or a dot.
        self._axes = "".join(np.where(moving, np.where(across > down, "x", "y"), "."))
        if not {"x", "y"} <= set(self._axes):
            raise UndecodedError("its outputs do not place the boxes in the image")
        self._responses: Responses = probe.responses(level)
        self._changes = differs(self._responses.after, self._responses.before)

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

    def read_outputs(self, on_black: np.ndarray) -> tuple[Columns, list[str]]:
        """A raw model's columns, and what was assumed. `on_black` is a black image's table."""
        columns = next(self.box_guesses(), None)
        first_placed = min(self._axes.index(axis) for axis in "xy")
        if columns is None or first_placed not in columns.box:
            raise UnrecognisedError("no four of its output columns behave like a box")
        free = [one for one in range(len(self._axes)) if one not in columns.box]
        scores, assumed = self._score_columns(free), []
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
        if (angle := self.angle_among(rest, columns)) is not None:
            columns = self.with_angle(columns, angle)
            if not self.turns_boxes:
                unit_name = "radians" if columns.radians_per_unit == 1 else "degrees"
                assumed.append(f"column {angle} is the angle in {unit_name}, from x toward y")
        elif self.turns_boxes:
            raise UnrecognisedError("its decode turns boxes, but no one column is their angle")
        return columns, assumed

    def _score_columns(self, free: list[int]) -> list[int]:
        """The first run from 0 to 1. Keypoints may have confidences, each after its x and y."""
        still = [one for one in free if self._axes[one] == "."]
        unit = [one for one in still if self.is_unit(one) and self._low[one] < self._high[one]]
        if not unit:
            raise UndecodedError("its outputs hold boxes, but no scores from 0 to 1")
        for column in set(still).difference(unit):
            low, high = self._low[column], self._high[column]
            if high - low < _SCORE_LIKE_SPAN or max(-low, high) < 1.001:
                raise UnrecognisedError(
                    f"output column {column} is like a score, but runs from {low:.3g} to {high:.3g}"
                )
        if len(unit) >= len(free) - 1:
            return unit
        starts = [one for one in unit if one - 1 not in unit]
        after_points = [one > 0 and one - 1 in free and one - 1 not in still for one in starts]
        if len(starts) > 1 and after_points != [False] + [True] * (len(starts) - 1):
            raise UnrecognisedError("several runs of its output columns could be the class scores")
        return [one for one in unit if one < min(starts[1:], default=len(self._axes))]

    @property
    def turns_boxes(self) -> bool:
        return any(node.op in ("Sin", "Cos") for node in self._probe.span.nodes)

    def angle_among(self, rest: Sequence[int], columns: Columns) -> int | None:
        """The one column left beside a centre and a size, or the one that the decode turns by."""
        if columns.form != forms.CENTRE_FORM or not (len(rest) == 1 or self.turns_boxes):
            return None
        if len(rest) == 1:
            return rest[0]
        probe = self._probe
        names = [node.inputs[0].name for node in probe.span.nodes if node.op in ("Sin", "Cos")]
        values = probe.span.run(names + probe.table.names, {**probe.blank, **probe.random_maps()})
        angles, table = np.concatenate([values[n].ravel() for n in names]), probe.table.read(values)
        return next((one for one in rest if np.isin(table[..., one], angles).all()), None)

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
        """They move together. Two keypoints would also lie together."""
        first, second = self._moves[list(box)].reshape(2, 2)
        together = np.allclose(first, second, rtol=0.05)
        return together and self._typical[box[0]] != self._typical[box[2]]

    def _shifts_per_width(self, box: Sequence[int]) -> tuple[float, float]:
        """The least and the most that x moves as one channel widens the box."""
        moves = (self._responses.after - self._responses.before)[self._changes[:, box[2]]]
        ratios = moves[:, box[0]] / moves[:, box[2]]
        return (ratios.min(), ratios.max()) if len(ratios) else (0.0, 0.0)

    def _objectness(self, scores: list[int], columns: Columns) -> int | None:
        """It has a map of its own, or it leads the classes in one map with centres and sizes."""
        channels = self._responses.channels
        moving = np.asarray(self._changes[:, columns.box].any(axis=1))
        changes = self._changes & ~moving[:, None]
        if len(scores) < 2:
            return None
        if not changes[:, [scores[0], scores[-1]]].any(axis=0).all():
            raise UnrecognisedError("its scores do not follow its maps")
        for column in (scores[0], scores[-1]):
            others = [one for one in scores if one != column]
            own, theirs = changes[:, column], changes[:, others].any(axis=1)
            if own.sum() != 1 or (own & theirs).any():
                continue
            own_map = channels[own.argmax()][0]
            if own_map not in {channels[index][0] for index in np.flatnonzero(theirs)}:
                return column if len(others) > 1 or self._codes_offsets(columns) else None
            box_maps = {channels[one][0] for one in np.flatnonzero(moving)}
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
