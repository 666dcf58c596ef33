"""The lines of YOLO's and DOTA's text files, each told by its own content."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from boxforge.errors import InputError
from boxforge.evaluation.classes import ClassMap
from boxforge.evaluation.keypoints import ends_in_keypoints
from boxforge.evaluation.text_files import MEBIBYTE, quoted, read_lines

BOX, POSE, OBB, SEGMENT, DOTA = "YOLO", "YOLO pose", "YOLO-OBB", "YOLO segments", "DOTA"

_LARGEST_FILE = 64 * MEBIBYTE
_NO_OBJECT = re.compile(r"#|(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
#: DOTA's tiling tools write 2 for an object that the tile cuts.
_DOTA_FLAGS = ("0", "1", "2")
_MOST_PIXELS = 1e9


class Row(NamedTuple):
    kind: str
    label: int
    #: x, y, x, y and so on: DOTA's in pixels, and the others as fractions of the image.
    points: list[float]
    difficult: bool = False
    #: Of YOLO's: all the numbers after the class, as they were written.
    written: Sequence[float] = ()


def read_rows(path: Path, classes: ClassMap, keypoint_values: int) -> Iterator[Row]:
    """`keypoint_values` is how many numbers follow a box, where that is known."""
    for number, line in read_lines(path, _LARGEST_FILE):
        if _NO_OBJECT.match(line):
            continue
        words = line.split()
        try:
            is_dota = _is_dota(words)
            yield (
                _dota_row(words, classes) if is_dota else _yolo_row(words, classes, keypoint_values)
            )
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None


def _is_dota(words: list[str]) -> bool:
    """Its class may be a number only where the flag follows, since no YOLO line has ten words."""
    has_flag = len(words) == 10 and words[9] in _DOTA_FLAGS
    return has_flag or (len(words) > 8 and not _is_number(words[8]))


def _dota_row(words: list[str], classes: ClassMap) -> Row:
    points, name, flag = _numbers(words[:8]), words[8:], "0"
    if len(name) > 1 and name[-1] in _DOTA_FLAGS:
        flag = name.pop()
    if max(map(abs, points)) > _MOST_PIXELS:
        raise InputError("a corner is too far away to be in an image")
    return Row(DOTA, classes.of_word(" ".join(name)), points, flag != "0")


def _yolo_row(words: list[str], classes: ClassMap, keypoint_values: int) -> Row:
    label, *written = _numbers(words)
    values = written
    if len(values) == 4:
        kind = BOX
    elif len(values) == 4 + keypoint_values or ends_in_keypoints(values):
        kind, values = POSE, values[:4]
    elif len(values) >= 6 and len(values) % 2 == 0:
        kind = OBB if len(values) == 8 else SEGMENT
    else:
        raise InputError(
            f"{len(words)} numbers are no label: YOLO has a class and then a centre and size, "
            "or a polygon's points, and DOTA has four corners and then a name"
        )
    # A corner of an object at the edge may lie outside the image, but not by a whole image.
    if stray := [value for value in values if not -1 <= value <= 2]:
        raise InputError(f"{stray[0]:g} is not a fraction of the image, as YOLO's numbers are")
    if not label.is_integer():
        raise InputError(f"the class {quoted(words[0])} is not a whole number")
    if kind in (BOX, POSE):
        x, y, width, height = values
        if min(width, height) < 0:
            raise InputError("the box has a negative size")
        left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        values = [left, top, right, top, right, bottom, left, bottom]
    return Row(kind, classes.of_number(int(label)), values, written=written)


def _numbers(words: list[str]) -> list[float]:
    try:
        values = [float(word) for word in words]
        if all(map(math.isfinite, values)):
            return values
    except ValueError:
        pass
    word = next(word for word in words if not (_is_number(word) and math.isfinite(float(word))))
    hint = ": put spaces between numbers, and a point before decimals" * ("," in word)
    raise InputError(f"{quoted(word)} is not a finite number{hint}")


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
