"""Reads the columns of a raw model, where no NMS shows which of them are the scores."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from boxforge.graph_rewrite.detector import table as forms
from boxforge.graph_rewrite.detector.columns.boxes import ColumnReader
from boxforge.graph_rewrite.detector.table import Columns
from boxforge.graph_rewrite.unrecognised import UnrecognisedError

#: An angle spans a quarter of a turn at least.
_SCORE_LIKE_SPAN = 1.5


def read_columns(reader: ColumnReader, on_black: np.ndarray) -> tuple[Columns, list[str]]:
    """Also returns what had to be assumed. `on_black` is a black image's table."""
    columns = next(reader.box_guesses(), None)
    if columns is None or min(map(reader.axes.index, "xy")) not in columns.box:
        raise UnrecognisedError("no four of its output columns behave like a box")
    # YOLOv6 fills the place of objectness with ones.
    ones = (reader.low == 1) & (reader.high == 1)
    free = [
        column
        for column in range(len(reader.axes))
        if column not in columns.box and not ones[column]
    ]
    scores, apart = _score_columns(reader, free)
    rest = sorted(set(free).difference(scores))
    if _is_multiplied_in(reader, scores, columns):
        scores, objectness = scores[1:], None
    elif (objectness := _objectness(reader, scores, columns)) is not None:
        scores.remove(objectness)
    if apart and objectness is None:
        raise UnrecognisedError("several runs of its output columns could be the class scores")

    classes: list[int | None] = list(scores)
    assumed = [] if objectness is None else ["objectness multiplies the class scores"]
    if objectness is None and len(scores) > 1:
        label = int(on_black[:, scores].mean(axis=0).argmax())
        sum_to_one = np.allclose(reader.wild[:, scores].sum(axis=1), 1, atol=1e-3)
        if sum_to_one and label in (0, len(scores) - 1):
            classes[label] = None
            assumed.append(f"class {label}, which a black image scores best in, is background")
        elif _codes_offsets(reader, columns) and _causes(reader, columns)[:, scores[0]].sum() == 1:
            assumed.append("the first score is a class, and not objectness")
    columns = replace(columns, classes=tuple(classes), objectness=objectness, extras=tuple(rest))
    if (angle := reader.angle_among(rest, columns)) is not None:
        columns = reader.with_angle(columns, angle)
        if not reader.turns_boxes:
            unit = "radians" if columns.radians_per_unit == 1 else "degrees"
            assumed.append(f"the one column left over is the angle in {unit}, from x toward y")
    elif reader.turns_boxes:
        raise UnrecognisedError("its decode turns boxes, but no one column is their angle")
    return columns, assumed


def _score_columns(reader: ColumnReader, free: list[int]) -> tuple[list[int], bool]:
    """Those from 0 to 1 but for keypoints' confidences, and whether the first stands apart."""
    still = [column for column in free if reader.axes[column] == "."]
    unit = [
        column
        for column in still
        if reader.is_unit(column) and reader.low[column] < reader.high[column]
    ]
    if not unit:
        raise UnrecognisedError("its outputs hold boxes, but no scores from 0 to 1")
    for column in set(still).difference(unit):
        low, high = reader.low[column], reader.high[column]
        if high - low < _SCORE_LIKE_SPAN or max(-low, high) < 1.001:
            raise UnrecognisedError(
                f"output column {column} is like a score, but runs from {low:.3g} to {high:.3g}"
            )
    unit_marks = dict.fromkeys(unit, "u")
    marks = "".join(unit_marks.get(column, reader.axes[column]) for column in free)
    if keypoints := re.fullmatch(r"[^u]*(u+)[^uxy]*(xyu)+[^u]*", marks):
        return unit[: len(keypoints[1])], False
    if re.fullmatch(r"[^u]*u+[^u]*", marks) or marks.count("u") == len(marks) - 1:
        return unit, False
    if re.fullmatch(r"u[^u]+u+[^u]*", marks):
        return unit, True
    raise UnrecognisedError("several runs of its output columns could be the class scores")


def _causes(reader: ColumnReader, columns: Columns) -> np.ndarray:
    """[channels, columns]: what each channel changes, unless it also changes the box."""
    return reader.changes & ~reader.changes[:, columns.box].any(axis=1, keepdims=True)


def _is_multiplied_in(reader: ColumnReader, scores: list[int], columns: Columns) -> bool:
    """Whether the first is an objectness that each of the others already holds."""
    causes = _causes(reader, columns)[:, scores]
    return len(scores) > 1 and causes[:, 0].sum() == 1 and bool(causes[causes[:, 0]].all())


def _objectness(reader: ColumnReader, scores: list[int], columns: Columns) -> int | None:
    """It has an output or a map of its own, or leads the classes in one map with the offsets."""
    if len(scores) < 2:
        return None
    causes, places = _causes(reader, columns), reader.table.places
    maps = np.array([name for name, _ in reader.channels])
    if not causes[:, [scores[0], scores[-1]]].any(axis=0).all():
        raise UnrecognisedError("its scores do not follow its maps")
    for column, other in [(scores[0], scores[-1]), (scores[-1], scores[0])]:
        if places[column][0].width == 1 < places[other][0].width and len(scores) > 2:
            return column
    offsets = _codes_offsets(reader, columns)
    for column in (scores[0], scores[-1]):
        own, theirs = causes[:, column], causes[:, [n for n in scores if n != column]].any(axis=1)
        if own.sum() != 1 or (own & theirs).any():
            continue
        if maps[own][0] not in maps[theirs]:
            return column if len(scores) > 2 or offsets else None
        box_maps = maps[reader.changes[:, columns.box].any(axis=1)]
        if column == scores[0] and maps[own][0] in box_maps and offsets:
            return column
    return None


def _codes_offsets(reader: ColumnReader, columns: Columns) -> bool:
    """Whether a channel moves the box and leaves its size, as no distance to a side does."""
    place, size = reader.changes[:, columns.box[:2]], reader.changes[:, columns.box[2:]]
    if columns.form == forms.CORNER_FORM:
        moves = reader.shifts[:, columns.box]
        size = np.abs(moves[:, 2:] - moves[:, :2]) > 0.01 * np.abs(moves).max(axis=1)[:, None]
    return bool((place.any(axis=1) & ~size.any(axis=1)).any())
