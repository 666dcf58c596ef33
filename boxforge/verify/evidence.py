"""What a report shows of a run: how far detections drifted, and the worst images.

Its size does not grow with the number of images, and it holds no pixels.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from boxforge.detections import Detections
from boxforge.preprocessing import Placement
from boxforge.verify.compare import BOUNDED, Comparison, Difference

WORST_IMAGES, SAMPLED_PAIRS = 6, 300
BINS_PER_DECADE = 20
#: The upper end of each bin of drift. The first bin holds exact agreement, and nothing else.
EDGES = np.array([0, *np.logspace(-9, 5, 14 * BINS_PER_DECADE + 1), np.inf])
_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99}


@dataclass(frozen=True)
class ShownImage:
    name: str
    #: None for ready tensors, generated scenes and saved results.
    path: Path | None
    #: Called only if the image is drawn, which is after the run.
    placement: Callable[[], Placement | None]
    #: Width and height.
    input_size: tuple[int, int] | None


class Histogram:
    def __init__(self) -> None:
        self.counts, self.largest = np.zeros(len(EDGES), np.int64), 0.0

    def add(self, drifts: np.ndarray) -> None:
        self.counts += np.bincount(EDGES.searchsorted(drifts), minlength=len(EDGES))
        self.largest = max(self.largest, float(drifts.max()))

    def quantile(self, share: float) -> float:
        """The end of its bin: never under the true value, and at most 12% over."""
        below = self.counts.cumsum()
        return min(float(EDGES[below.searchsorted(share * below[-1])]), self.largest)

    def to_json(self) -> dict[str, float] | None:
        if not self.counts.any():
            return None
        quantiles = {name: self.quantile(share) for name, share in _QUANTILES.items()}
        return quantiles | {"largest": self.largest}


class PairSample:
    """A uniform sample of pairs of detections. Sides that agree keep the same ones."""

    def __init__(self) -> None:
        self.seen, self._rng = 0, np.random.default_rng(0)
        self._rows = np.zeros((0, 10))

    def add(
        self, reference: Detections, found: Detections, rows: list[int], others: list[int]
    ) -> None:
        # Each pair takes a random place among all those seen so far (reservoir sampling).
        order = np.arange(self.seen, self.seen + len(rows))
        places = np.where(order < SAMPLED_PAIRS, order, self._rng.random(len(rows)) * (order + 1))
        kept = np.flatnonzero(places < SAMPLED_PAIRS)
        if not self.seen:
            self._rows = np.zeros((SAMPLED_PAIRS, 2 * reference.boxes.shape[1] + 2))
        self.seen += len(rows)
        if len(kept):
            first, second = np.array(rows)[kept], np.array(others)[kept]
            boxes = reference.boxes[first], found.boxes[second]
            scores = reference.scores[first, None], found.scores[second, None]
            self._rows[places[kept].astype(int)] = np.concatenate([*boxes, *scores], axis=1)

    @property
    def boxes(self) -> list[np.ndarray]:
        """The reference's, and the other side's."""
        return np.hsplit(self._rows[: self.seen, :-2], 2)

    @property
    def scores(self) -> list[np.ndarray]:
        return list(self._rows[: self.seen, -2:].T)


@dataclass
class SideDrift:
    box: Histogram = field(default_factory=Histogram)
    score: Histogram = field(default_factory=Histogram)
    matched: PairSample = field(default_factory=PairSample)
    #: Pairs beyond the tolerance: moved, rescored or of another class.
    altered: PairSample = field(default_factory=PairSample)


@dataclass(frozen=True)
class WorstImage:
    image: ShownImage
    #: Those with the same differences here. The detections are the first's, which drifted most.
    sides: tuple[str, ...]
    reference: Detections
    found: Detections
    differences: list[Difference]
    #: Faults, bounded differences, box drift, score drift, matches: the greater, the worse.
    rank: tuple[int, int, float, float, int]

    @property
    def causes(self) -> Counter[str]:
        return Counter(one.cause for one in self.differences)

    @property
    def box_drift(self) -> float:
        return self.rank[2]

    @property
    def score_drift(self) -> float:
        return self.rank[3]


@dataclass(eq=False)
class Evidence:
    sides: dict[str, SideDrift] = field(default_factory=dict)
    #: The worst first.
    worst: list[WorstImage] = field(default_factory=list)

    def add(
        self,
        side: str,
        image: ShownImage,
        reference: Detections,
        found: Detections,
        comparison: Comparison,
    ) -> None:
        """Boxes are in the input's pixels."""
        if side not in self.sides:
            self.sides[side] = SideDrift()
        drift, pairs, differences = self.sides[side], comparison.pairs, comparison.differences
        largest = 0.0, 0.0
        if pairs:
            boxes = np.array([pair.box_drift for pair in pairs])
            scores = np.array([pair.score_drift for pair in pairs])
            drift.box.add(boxes)
            drift.score.add(scores)
            rows, others = [pair.reference for pair in pairs], [pair.found for pair in pairs]
            drift.matched.add(reference, found, rows, others)
            largest = float(boxes.max()), float(scores.max())
        altered = [
            (one.reference, one.found)
            for one in differences
            if one.reference is not None and one.found is not None
        ]
        if altered:
            drift.altered.add(reference, found, *map(list, zip(*altered, strict=True)))
        if pairs or differences:
            faults = sum(one.cause not in BOUNDED for one in differences)
            rank = faults, len(differences) - faults, *largest, len(pairs)
            self._consider(WorstImage(image, (side,), reference, found, differences, rank))

    def _consider(self, new: WorstImage) -> None:
        twin = next((one for one in self.worst if _agree(one, new)), None)
        others = [one for one in self.worst if one is not twin]
        if twin and twin.rank >= new.rank:
            new = replace(twin, sides=twin.sides + new.sides)
        elif twin or len(others) < WORST_IMAGES or new.rank > others[-1].rank:
            sides = new.sides + (twin.sides if twin else ())
            new = replace(new, sides=sides, reference=_own(new.reference), found=_own(new.found))
        else:
            return
        self.worst = sorted([*others, new], key=lambda one: one.rank, reverse=True)[:WORST_IMAGES]

    def to_json(self) -> dict[str, Any]:
        return {
            "sides": [
                {"name": name, "box_drift": one.box.to_json(), "score_drift": one.score.to_json()}
                for name, one in self.sides.items()
            ],
            "worst_images": [
                {
                    "image": one.image.name,
                    "sides": list(one.sides),
                    "causes": dict(one.causes),
                    "largest_box_drift": one.box_drift,
                    "largest_score_drift": one.score_drift,
                }
                for one in self.worst
            ],
        }


def _agree(kept: WorstImage, new: WorstImage) -> bool:
    if (kept.image.name, kept.image.path) != (new.image.name, new.image.path):
        return False
    first, second = (
        Counter((one.cause, one.reference) for one in side.differences) for side in (kept, new)
    )
    return first == second and new.sides[0] not in kept.sides


def _own(detections: Detections) -> Detections:
    """A view would keep its whole batch alive, and a runner may write over it."""
    return Detections(detections.boxes.copy(), detections.scores.copy(), detections.classes.copy())
