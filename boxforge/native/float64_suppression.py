"""Suppression among float64 boxes, with each pair of neighbours measured on its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from boxforge.boxes import as_rotated
from boxforge.native.float64_iou import aligned_overlaps, localised, may_overlap, reach_of
from boxforge.oracle.overlap import polygon_iou, prob_iou

#: How far float32 arithmetic moves an overlap, for each unit of the longer box's aspect.
ROUNDING = 4e-6
#: An overlap this near the threshold equals it, but for float64's own rounding.
_TIE = 1e-12
#: No more pairs than this, and some for each box, are listed at a time.
_PAIRS, _PAIRS_A_BOX = 1 << 14, 16
#: After this many, all the boxes are decided anew.
_MOST_PASSES = 4

#: Reaches within this ratio share a grid.
_LEVEL_RATIO = 8.0
_PAIRS_AT_ONCE = 1 << 17
_ROW_HASH = 2_654_435_761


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


class Neighbours:
    """Every pair of a source and a target within the sum of their reaches, and some others.

    `points` are x, y and a positive reach [N, 3], which `sources` and `targets` index.
    The length is known before any pair is listed.
    """

    def __init__(self, points: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
        self._runs: list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]] = []
        source_levels, target_levels = (
            np.floor(np.log(points[side, 2]) / np.log(_LEVEL_RATIO)) for side in (sources, targets)
        )
        # A pair is found on the level of its larger member.
        for level in np.union1d(source_levels, target_levels):
            self._search(points, sources[source_levels == level], targets[target_levels <= level])
            self._search(points, sources[source_levels < level], targets[target_levels == level])

    def __len__(self) -> int:
        return sum(int(counts.sum()) for *_, counts in self._runs)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of sources, with their targets."""
        for sources, targets, starts, counts in self._runs:
            ends = np.cumsum(counts)
            cuts = np.searchsorted(ends, np.arange(_PAIRS_AT_ONCE, ends[-1], _PAIRS_AT_ONCE))
            for part in np.split(np.arange(len(sources)), np.unique(cuts)):
                runs = np.repeat(part, counts[part])
                within = np.arange(len(runs)) - np.searchsorted(runs, runs)
                yield sources[runs], targets[starts[runs] + within]

    def _search(self, points: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
        """Sorts both into horizontal strips, in which a source's neighbours are three runs."""
        if not len(sources) or not len(targets):
            return
        height = points[sources, 2].max() + points[targets, 2].max()
        if 16 * len(sources) < len(targets):
            targets = _around(points, sources, targets, height)
        elif 16 * len(targets) < len(sources):
            sources = _around(points, targets, sources, height)
        if not len(sources) or not len(targets):
            return

        def in_strips(side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            # Complex numbers sort by their real part first.
            keys = np.floor(points[side, 1] / height) + 1j * points[side, 0]
            order = np.argsort(keys)
            return side[order], keys[order]

        (sources, source_keys), (targets, target_keys) = in_strips(sources), in_strips(targets)
        reach = 1j * (points[sources, 2] + points[targets, 2].max())
        for strip in (-1, 0, 1):
            starts = np.searchsorted(target_keys, source_keys + strip - reach, "left")
            ends = np.searchsorted(target_keys, source_keys + strip + reach, "right")
            self._runs.append((sources, targets, starts, ends - starts))


@np.errstate(invalid="ignore", over="ignore")
def _around(points: np.ndarray, few: np.ndarray, many: np.ndarray, cell: float) -> np.ndarray:
    """Those of `many` in a cell beside one of `few`, and some others. It saves sorting the rest."""

    def cells(side: np.ndarray) -> np.ndarray:
        x, y = (np.floor(points[side, axis] / cell).astype(np.int64) for axis in (0, 1))
        return x + y * _ROW_HASH

    is_near = np.zeros(16 * len(many) + 1, bool)
    steps = np.add.outer([-1, 0, 1], [-_ROW_HASH, 0, _ROW_HASH]).reshape(9, 1)
    is_near[(cells(few) + steps) % len(is_near)] = True
    return many[is_near[cells(many) % len(is_near)]]
