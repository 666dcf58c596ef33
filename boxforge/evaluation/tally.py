"""What AP needs to remember of a run: 24 bytes a detection, and no boxes."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from boxforge.evaluation.matching import DOTA_TRIAL, Outcome

_MASK = (np.uint8, DOTA_TRIAL // 8 + 1)
_DETECTION = np.dtype([("class", "i4"), ("score", "f8"), ("right", *_MASK), ("excused", *_MASK)])
_LABEL = np.dtype([("class", "i4"), ("required", *_MASK)])


@dataclass(frozen=True)
class Ranking:
    """One class: its detections, best first, and its labels. Flags are [trials, N]."""

    label: int
    images: np.ndarray
    right: np.ndarray
    excused: np.ndarray
    label_images: np.ndarray
    required: np.ndarray


class Tally:
    def __init__(self) -> None:
        self._detections, self._labels = bytearray(), bytearray()
        self._detection_counts, self._label_counts = array("i"), array("i")

    @property
    def images(self) -> int:
        return len(self._label_counts)

    @property
    def detections(self) -> int:
        return sum(self._detection_counts)

    def add(
        self, classes: np.ndarray, scores: np.ndarray, label_classes: np.ndarray, outcome: Outcome
    ) -> None:
        found, labels = np.empty(len(classes), _DETECTION), np.empty(len(label_classes), _LABEL)
        found["class"], found["score"] = classes, scores
        found["right"], found["excused"] = _packed(outcome.right), _packed(outcome.excused)
        labels["class"], labels["required"] = label_classes, _packed(outcome.required)
        self._detections += found.tobytes()
        self._labels += labels.tobytes()
        self._detection_counts.append(len(found))
        self._label_counts.append(len(labels))

    def has_the_labels_of(self, other: Tally) -> bool:
        return (self._label_counts, self._labels) == (other._label_counts, other._labels)

    def rankings(self) -> Iterator[Ranking]:
        """Of each class that has labels. Equal scores stay in the order of the images."""
        found = np.frombuffer(bytes(self._detections), _DETECTION)
        labels = np.frombuffer(bytes(self._labels), _LABEL)
        images = np.repeat(np.arange(self.images), self._detection_counts)
        label_images = np.repeat(np.arange(self.images), self._label_counts)
        order = np.lexsort((-found["score"], found["class"]))
        label_order = np.argsort(labels["class"], kind="stable")
        classes, label_classes = found["class"][order], labels["class"][label_order]
        for label in np.unique(label_classes):
            rows = order[_run_of(label, classes)]
            label_rows = label_order[_run_of(label, label_classes)]
            yield Ranking(
                int(label),
                images[rows],
                _flags(found["right"][rows]),
                _flags(found["excused"][rows]),
                label_images[label_rows],
                _flags(labels["required"][label_rows]),
            )


def _run_of(value: np.generic, ordered: np.ndarray) -> slice:
    return slice(ordered.searchsorted(value, "left"), ordered.searchsorted(value, "right"))


def _packed(masks: np.ndarray) -> np.ndarray:
    return masks.astype("<i8").view(np.uint8).reshape(-1, 8)[:, : _MASK[1]]


def _flags(packed: np.ndarray) -> np.ndarray:
    return np.unpackbits(packed.T, axis=0, bitorder="little").view(bool)
