"""Runs the oracle's selection on moved scores and overlaps, and notes what removed each."""

from __future__ import annotations

from enum import Enum, auto

import numpy as np

from boxforge.oracle.nms import suppress
from boxforge.verify.judge.witness.candidates import NONE
from boxforge.verify.judge.witness.moves import Moves, Ranking


class Fate(Enum):
    KEPT = auto()
    UNDER_THRESHOLD = auto()
    OTHER_CLASS = auto()
    OVER_CAP = auto()
    SUPPRESSED = auto()
    OVER_CLASS_LIMIT = auto()
    OVER_LIMIT = auto()


class Replay:
    def __init__(self, moves: Moves, ranking: Ranking) -> None:
        self._pool = pool = moves.pool
        self.ranking, rules = ranking, pool.rules
        entering = np.ones(len(pool), bool)
        if pool.class_cap:
            for label in np.unique(pool.classes):
                entering[ranking.order(pool.classes == label)[pool.class_cap :]] = False
        order = ranking.order(entering)[: rules.max_candidates]
        order = order[np.isfinite(pool.boxes[order]).all(axis=1)]
        #: Each candidate's place in the order, and the first that suppressed it, or NONE.
        self.places, self.suppressors = np.full((2, len(pool)), NONE)
        self.places[order] = np.arange(len(order))
        #: Those that had their turn to suppress.
        self.active = np.zeros(len(pool), bool)

        def overlaps_with_later(place: int) -> np.ndarray:
            candidate = int(order[place])
            struck = moves.struck_by(candidate)
            struck = struck[self.places[struck] > place]
            self.active[candidate] = True
            self.suppressors[struck[self.suppressors[struck] == NONE]] = candidate
            overlaps = np.zeros(len(order) - place - 1, np.float32)
            overlaps[self.places[struck] - place - 1] = np.inf
            return overlaps

        self.kept = np.zeros(len(pool), bool)
        self.kept[order[suppress(pool.classes[order], overlaps_with_later, rules)]] = True
        #: Where it is not the result that the moves aimed at.
        self.misses = np.flatnonzero(self.kept != moves.wanted)

    @classmethod
    def nearest(cls, moves: Moves) -> Replay:
        """The first that gives the result, or else the one that comes nearest."""
        replays = []
        for ranking in moves.rankings():
            replays.append(cls(moves, ranking))
            if not len(replays[-1].misses):
                break
        return min(replays, key=lambda replay: len(replay.misses))

    def fate(self, candidate: int) -> Fate:
        pool = self._pool
        if self.kept[candidate]:
            return Fate.KEPT
        if self.ranking.scores[candidate] == -np.inf:
            return Fate.UNDER_THRESHOLD if self.in_slot_of(candidate) == NONE else Fate.OTHER_CLASS
        if self.places[candidate] == NONE:
            return Fate.OVER_CAP
        if self.suppressors[candidate] != NONE:
            return Fate.SUPPRESSED
        of_its_class = self.kept[pool.classes == pool.classes[candidate]].sum()
        is_full = 0 < pool.rules.max_per_class <= of_its_class
        return Fate.OVER_CLASS_LIMIT if is_full else Fate.OVER_LIMIT

    def in_slot_of(self, candidate: int) -> int:
        """The candidate that its anchor became, or NONE."""
        slots = self._pool.slots
        rows = np.flatnonzero((slots == slots[candidate]) & (self.ranking.scores > -np.inf))
        return int(rows.max(initial=NONE))
