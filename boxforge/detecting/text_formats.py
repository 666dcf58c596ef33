"""Formats of many text files: YOLO's, one for each image, and DOTA's, one for each class."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from boxforge.detecting.results import ImageDetections
from boxforge.detecting.sources import distinct
from boxforge.feeding import Sample

_UNSAFE_IN_FILE_NAMES = '/\\:*?"<>|'
_LONGEST_NAME = 200


class YoloFiles:
    def __init__(self, samples: Sequence[Sample]) -> None:
        names = [one.name for one in samples]
        stems = distinct([str(PurePosixPath(name).with_suffix("")) for name in names], names)
        self.files = [f"{stem}.txt" for stem in stems]

    def write(self, folder: Path, results: Iterable[ImageDetections]) -> None:
        for file, found in zip(self.files, results, strict=True):
            if found.rotated:
                fractions = (found.polygons / found.size).reshape(-1, 8)
            else:
                low, high = found.boxes[:, :2], found.boxes[:, 2:]
                fractions = np.hstack([(low + high) / 2, high - low]) / (found.size * 2)
            with (folder / file).open("x", encoding="ascii") as text:
                for label, row, score in zip(found.classes, fractions, found.scores, strict=True):
                    text.write(f"{label} {_words(row, 6)} {score:.6f}\n")


class DotaFiles:
    def __init__(self, samples: Sequence[Sample], class_names: Sequence[str]) -> None:
        names = [one.name for one in samples]
        self._images = distinct(
            [_one_word(PurePosixPath(name).stem) for name in names], list(map(_one_word, names))
        )
        words = [_file_word(name) or str(label) for label, name in enumerate(class_names)]
        numbered = [f"{word}_{label}" for label, word in enumerate(words)]
        self.files = [f"Task1_{word}.txt" for word in distinct(words, numbered)]

    def write(self, folder: Path, results: Iterable[ImageDetections]) -> None:
        for file in self.files:  # The evaluation wants a file for every class.
            (folder / file).touch(exist_ok=False)
        for image, found in zip(self._images, results, strict=True):
            polygons = found.polygons.reshape(-1, 8)
            # One at a time, since there may be more classes than files can be open.
            for label in np.unique(found.classes):
                with (folder / self.files[label]).open("a", encoding="utf-8") as text:
                    for row in np.flatnonzero(found.classes == label):
                        text.write(f"{image} {found.scores[row]:.6f} {_words(polygons[row], 2)}\n")


def _words(numbers: np.ndarray, decimals: int) -> str:
    return " ".join(f"{number:.{decimals}f}" for number in numbers.tolist())


def _one_word(name: str) -> str:
    return "".join(c if c.isprintable() and not c.isspace() else "_" for c in name)


def _file_word(name: str) -> str:
    """Spaces become hyphens, as in DOTA's own small-vehicle."""
    word = _one_word("-".join(name.split()))
    safe = "".join("_" if c in _UNSAFE_IN_FILE_NAMES else c for c in word)
    return safe.encode()[:_LONGEST_NAME].decode(errors="ignore")
