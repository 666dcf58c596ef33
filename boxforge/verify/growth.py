"""Rounding makes as many boxes larger as smaller. A fault of scale moves them all one way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boxforge.detections import Detections
from boxforge.oracle.boxes import as_rotated
from boxforge.verify.matching import Pair

_ENOUGH = 10


@dataclass
class Growth:
    pairs: int = 0
    larger: int = 0
    smaller: int = 0

    def add(
        self, reference: Detections, found: Detections, pairs: Sequence[Pair], share: float
    ) -> None:
        if not pairs:
            return
        due = _areas(reference.boxes[[one.reference for one in pairs]])
        got, factor = _areas(found.boxes[[one.found for one in pairs]]), (1 + share) ** 2
        self.pairs += len(pairs)
        self.larger += int((got > due * factor).sum())
        self.smaller += int((got * factor < due).sum())

    def failure(self, share: float) -> str | None:
        """Noise beyond `share` is common, so each box that goes the other way cancels one."""
        if abs(self.larger - self.smaller) <= max(self.pairs / 2, _ENOUGH):
            return None
        word = "larger" if self.larger > self.smaller else "smaller"
        return f"most boxes are {word} than the reference's, by over {share:.0%} a side"


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.abs(as_rotated(boxes)[:, 2:4].prod(axis=1))
