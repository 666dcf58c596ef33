"""Moves the candidates' scores and overlaps, within a tolerance, toward one side's result.

The kept candidates take that side's own scores and boxes. Each of the others is put as high as it
can be while something still removes it, where it best serves to suppress others or to fill a cap.
These are only proposals: `replay` decides what they give.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from boxforge.detections import Detections
from boxforge.verify.judge.witness.candidates import NONE, Candidates
from boxforge.verify.tolerance import Tolerance

#: What float32 alone may do to a score or an overlap.
SCORE_ROUNDING, _OVERLAP_ROUNDING = 1e-6, 1e-3
_TRIES = 5


@dataclass(frozen=True)
class Ranking:
    #: Minus infinity for one whose anchor has another class, or that fell under the threshold.
    scores: np.ndarray
    #: The order of equal scores.
    turns: np.ndarray

    def order(self, among: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(among & (self.scores > -np.inf))
        return rows[np.lexsort((self.turns[rows], -self.scores[rows]))]


class Moves:
    def __init__(
        self, pool: Candidates, result: Detections, candidates: np.ndarray, tolerance: Tolerance
    ) -> None:
        """`candidates` holds the one that each detection of `result` is."""
        self.pool, self._rules, self._slack = pool, pool.rules, tolerance.overlap
        self._result, self._kept = result, candidates[candidates != NONE]
        self._known = result.take(candidates != NONE)
        self.wanted = np.isin(np.arange(len(pool)), self._kept)
        self._is_free = ~np.isin(pool.slots, pool.slots[self._kept])
        self._floors, self._ceilings = pool.to_beat - tolerance.score, pool.scores + tolerance.score
        self._threshold = float(np.float32(pool.rules.score_threshold))
        self._struck: dict[int, np.ndarray] = {}
        #: For one that is not kept: the kept ones that it overlaps however the overlap moves.
        self._threatens: dict[int, list[int]] = defaultdict(list)
        for row in range(len(self._known)):
            self._move_overlaps_of(row)

    def struck_by(self, candidate: int) -> np.ndarray:
        """Those that it suppresses if it comes before them."""
        if candidate not in self._struck:
            near = self.pool.within_reach(candidate, self._slack)
            certain = np.array(self._threatens[candidate], int)
            self._struck[candidate] = np.append(near[~self.wanted[near]], certain)
        return self._struck[candidate]

    def rankings(self) -> Iterator[Ranking]:
        """The one that moves least comes first."""
        pool, unmoved = self.pool, self._of_the_kept()
        entering = self._is_free & pool.leads & (pool.scores > self._threshold)
        unmoved.scores[entering] = pool.scores[entering]
        yield unmoved
        barred = np.zeros(len(pool), bool)
        for _ in range(_TRIES):
            ranking, stranded, offered = self._raised(barred)
            yield self._within_caps(ranking)
            if self._rules.suppression != "fast":
                return
            # A suppressed box still suppresses, so the class that its anchor takes may matter.
            helpers = self._helpers_of(
                stranded, np.where(ranking.scores > -np.inf, -np.inf, offered)
            )
            if not helpers:
                return
            barred |= np.isin(pool.slots, pool.slots[helpers])
            barred[helpers] = False

    def _helpers_of(self, stranded: np.ndarray, levels: np.ndarray) -> list[int]:
        """For each stranded anchor, a candidate that would suppress it from one of these levels."""
        pool, helpers = self.pool, {}
        for candidate in np.flatnonzero(np.isin(pool.slots, pool.slots[stranded])).tolist():
            near = pool.within_reach(candidate, self._slack)
            for helper in near[levels[near] >= self._floors[candidate]][:1].tolist():
                helpers[int(pool.slots[candidate])] = helper
        return list({int(pool.slots[helper]): helper for helper in helpers.values()}.values())

    def _move_overlaps_of(self, row: int) -> None:
        """Between two kept boxes the overlap is known. Any other may move by the tolerance."""
        pool, candidate, box = self.pool, int(self._kept[row]), self._known.boxes[row]
        limit, (rivals, boxes) = self._rules.iou_threshold, pool.rivals(candidate)
        before, after = pool.overlaps(pool.boxes[candidate], boxes), pool.overlaps(box, boxes)
        is_open = ~self.wanted[rivals]
        possible = np.maximum(before, after) > max(limit - self._slack, 0)
        for rival in rivals[is_open & (np.minimum(before, after) > limit + self._slack)].tolist():
            self._threatens[rival].append(candidate)
        clashing = pool.overlaps(box, self._known.boxes) > limit + _OVERLAP_ROUNDING
        clashing &= np.isin(self._kept, rivals[~is_open])
        self._struck[candidate] = np.append(rivals[is_open & possible], self._kept[clashing])

    def _of_the_kept(self) -> Ranking:
        scores, own = np.full(len(self.pool), -np.inf), self._known.scores.astype(np.float64)
        scores[self._kept] = np.where(own > self._threshold - SCORE_ROUNDING, own, -np.inf)
        return Ranking(scores, np.where(self.wanted, 0, len(self.pool) + 1))

    def _raised(self, barred: np.ndarray) -> tuple[Ranking, np.ndarray, np.ndarray]:
        """A widest-path search, outward from the kept candidates and from the limits.

        It also gives those that nothing removes, and the highest score that each could have had.
        """
        pool, rules, ranking = self.pool, self._rules, self._of_the_kept()
        is_fast = rules.suppression == "fast"
        harmless = self._ceilings.copy()
        for rival, threatened in self._threatens.items():
            harmless[rival] = ranking.scores[threatened].min(initial=harmless[rival])
        offered, covered = np.full((2, len(pool)), -np.inf)
        waiting: list[tuple[bool, float, int]] = []

        def offer(rows: np.ndarray, levels: np.ndarray) -> None:
            lowest = np.maximum(offered[rows], self._threshold)
            fits = self._is_free[rows] & (levels > lowest) & (levels >= self._floors[rows])
            fits &= ~barred[rows]
            offered[rows[fits]] = levels[fits]
            for row, level in zip(rows[fits].tolist(), levels[fits].tolist(), strict=True):
                heapq.heappush(waiting, (not pool.leads[row], -level, row))

        def suppress_with(candidate: int) -> None:
            rows, level = self.struck_by(candidate), ranking.scores[candidate]
            covered[rows] = np.maximum(covered[rows], level)
            offer(rows, np.minimum((harmless if is_fast else self._ceilings)[rows], level))

        for candidate in self._kept.tolist():
            suppress_with(candidate)
        limits = self._limits()
        offer(np.arange(len(pool)), np.minimum(harmless, limits))
        # One that is over the limit of its class still suppresses other classes.
        survivors_hide = rules.class_agnostic and rules.max_per_class > 0
        placed: set[int] = set()
        while waiting:
            _, negated, candidate = heapq.heappop(waiting)
            if (slot := int(pool.slots[candidate])) in placed:
                continue
            placed.add(slot)
            ranking.scores[candidate], ranking.turns[candidate] = -negated, len(placed)
            if is_fast or (survivors_hide and -negated > covered[candidate]):
                suppress_with(candidate)

        left = self._is_free & pool.leads & ~np.isin(pool.slots, list(placed))
        left &= self._floors > self._threshold
        ranking.scores[left] = self._floors[left]
        return ranking, left, offered

    def _limits(self) -> np.ndarray:
        """For each candidate, the score under which a limit on detections removes it."""
        rules, result, limits = self._rules, self._result, np.full(len(self.pool), -np.inf)
        if len(result) >= rules.max_det:
            limits[:] = result.scores.min(initial=np.inf)
        for label, count in zip(*np.unique(result.classes, return_counts=True), strict=True):
            if 0 < rules.max_per_class <= count:
                limits[self.pool.classes == label] = result.scores[result.classes == label].min()
        return limits

    def _within_caps(self, ranking: Ranking) -> Ranking:
        """Lowers as few as it takes to leave the kept ones within the caps on candidates."""
        pool, entering = self.pool, np.ones(len(self.pool), bool)
        if pool.class_cap:
            for label in np.unique(pool.classes):
                self._make_room(ranking, pool.classes == label, pool.class_cap)
                entering[ranking.order(pool.classes == label)[pool.class_cap :]] = False
        self._make_room(ranking, entering, self._rules.max_candidates)
        return ranking

    def _make_room(self, ranking: Ranking, among: np.ndarray, cap: int) -> None:
        order = ranking.order(among)
        if (last := np.flatnonzero(self.wanted[order]).max(initial=-1)) < cap:
            return
        ahead, level = order[:last], ranking.scores[order[last]]
        movable = ahead[~self.wanted[ahead] & (self._floors[ahead] <= level)]
        ranking.scores[movable[cap - last - 1 :]] = level
