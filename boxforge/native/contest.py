"""Suppression among float64 boxes, with each pair measured on its own."""

from __future__ import annotations

import itertools

import numpy as np

from boxforge.boxes import as_rotated
from boxforge.native.far_pairs import localised, may_overlap, reach_of
from boxforge.native.float64_iou import aligned_overlaps
from boxforge.native.neighbours import Neighbours
from boxforge.oracle.overlap import polygon_iou, prob_iou

#: How far float32 arithmetic moves an overlap, for each unit of the longer box's aspect.
ROUNDING = 4e-6
#: An overlap this near the threshold equals it, but for float64's own rounding.
_TIE = 1e-12
#: No more pairs than this, and some for each box, are listed at a time.
_PAIRS, _PAIRS_A_BOX = 1 << 14, 16
#: After this many, all the boxes are decided anew.
_MOST_PASSES = 4


def sides_of(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shorter and the longer."""
    sides = boxes[:, 2:4] if boxes.shape[1] == 5 else abs(boxes[:, 2:] - boxes[:, :2])
    return np.minimum(*sides.T), np.maximum(*sides.T)


class Contest:
    """The boxes are finite, and best first. Each is named by its rank."""

    def __init__(
        self, boxes: np.ndarray, groups: np.ndarray | None, threshold: float, overlap: str
    ) -> None:
        self._boxes, self._groups = boxes, groups
        self._threshold, self._overlap = threshold, overlap
        self._rotated = as_rotated(boxes)
        reach = reach_of(np, self._rotated, overlap)
        self._points = np.column_stack([self._rotated[:, :2], reach])
        shorter, longer = sides_of(boxes)
        self._contends = (shorter > 0) & np.isfinite(reach)
        self._doubt = ROUNDING * longer / shorter
        self._struck = np.zeros(len(boxes), bool)

    def corrected(self, kept: np.ndarray, unsure: np.ndarray, is_greedy: bool) -> np.ndarray:
        """Which boxes are kept, from a mask that is right unless an unsure box has had a say."""
        everyone = np.flatnonzero(self._contends)
        for passes in itertools.count(1):
            reopened = self._contends & (unsure | (passes > _MOST_PASSES))
            others = np.flatnonzero(self._contends & ~reopened)
            if len(others) < len(everyone) / 2:
                reopened = self._contends
            else:
                for _, neighbours in Neighbours(self._points, np.flatnonzero(reopened), others):
                    reopened[neighbours] = True
            self._struck, ranks = ~kept & ~reopened, np.flatnonzero(reopened)
            if not is_greedy:
                self._strike(everyone, ranks)
                break
            settled = np.flatnonzero(self._contends & ~reopened)
            self._strike(self._standing(settled), ranks)
            self._decide(self._standing(ranks))
            # A box whose fate has changed may change that of its own neighbours.
            changed = (self._struck == kept) & ~unsure
            if not len(settled) or not changed.any():
                break
            unsure = unsure | changed
        return ~self._struck

    def _decide(self, ranks: np.ndarray) -> None:
        """Greedy suppression among boxes that no earlier one has struck."""
        if len(ranks) < 2:
            return
        near = Neighbours(self._points, ranks, ranks)
        if len(near) > _PAIRS + _PAIRS_A_BOX * len(ranks):
            # In a crowd, the better half's few survivors remove most of the rest.
            del near
            better, worse = np.array_split(ranks, 2)
            self._decide(better)
            self._strike(self._standing(better), worse)
            self._decide(self._standing(worse))
            return
        sources, targets = np.hstack([self._hits(*batch) for batch in near])
        order, struck = np.argsort(sources), set()
        for source, target in zip(sources[order].tolist(), targets[order].tolist(), strict=True):
            if source not in struck:
                struck.add(target)
        self._struck[list(struck)] = True

    def _strike(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Every one of `sources` suppresses."""
        near = Neighbours(self._points, sources, self._standing(targets))
        if len(near) > _PAIRS + _PAIRS_A_BOX * (len(sources) + len(targets)):
            del near
            for half in np.array_split(sources, 2):
                self._strike(half, self._standing(targets))
            return
        for batch in near:
            self._struck[self._hits(*batch)[1]] = True

    def _standing(self, ranks: np.ndarray) -> np.ndarray:
        return ranks[~self._struck[ranks]]

    def _hits(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The pairs [2, N] in which the first would suppress the second."""
        rivals = (sources < targets) & ~self._struck[targets]
        if self._groups is not None:
            rivals &= self._groups[sources] == self._groups[targets]
        pairs, overlap = np.stack([sources[rivals], targets[rivals]]), self._overlap
        better, worse = self._rotated[pairs]
        pairs = pairs[:, may_overlap(np, better, worse, overlap)]
        a, b = self._boxes[pairs]
        if a.shape[1] == 4:  # Far from the origin, a centre has fewer digits than the corners.
            origin = np.tile(a[:, :2], 2)
            a, b = as_rotated(a - origin), as_rotated(b - origin)
        excess = aligned_overlaps(a, b, overlap).astype(np.float64) - self._threshold
        if (in_doubt := abs(excess) <= np.maximum(*self._doubt[pairs])).any():
            measure = prob_iou if overlap == "probiou" else polygon_iou
            exact = measure(*localised(np, a[in_doubt], b[in_doubt]))
            excess[in_doubt] = exact - self._threshold
        return pairs[:, excess > _TIE]
