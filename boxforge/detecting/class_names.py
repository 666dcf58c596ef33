"""What to call a model's classes."""

from __future__ import annotations

from pathlib import Path

from boxforge.errors import InputError
from boxforge.evaluation.classes import coco_names
from boxforge.evaluation.dataset import looks_like_yaml, read_yaml
from boxforge.files.text import MEBIBYTE, read_lines, read_start
from boxforge.files.writing import StrPath
from boxforge.models import ModelOrInterface, class_names

_LARGEST_FILE = 4 * MEBIBYTE


def names_of_classes(model: ModelOrInterface, count: int, given: StrPath | None) -> list[str]:
    """From a list, a data.yaml or "coco", else from the model. One with no name has its number."""
    if given is None:
        names = class_names(model)
    elif str(given) == "coco":
        if not (names := coco_names(count)):
            raise InputError(f"--names coco needs a model of 80, 90, 91 or 92 classes, not {count}")
    else:
        names = _read(Path(given))
        if sorted(names) != list(range(count)):
            raise InputError(
                f"{given} names {len(names)} classes, but the model has {count}, numbered from 0"
            )
    return [names.get(index, str(index)) for index in range(count)]


def _read(path: Path) -> dict[int, str]:
    if looks_like_yaml(read_start(path)):
        return read_yaml(path).names
    return dict(enumerate(line for _, line in read_lines(path, _LARGEST_FILE)))
