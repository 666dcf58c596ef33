"""Replays the selection toward each side's result, and names the move behind each difference.

A difference has a witness only if one replay gives the reference's outcome for it, and the other
gives the other side's, for it and for all the candidates that it competes with.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from boxforge.detections import Decoded, Detections
from boxforge.rules import NmsRules
from boxforge.verify.judge.witness.candidates import NONE, Candidates, with_detections
from boxforge.verify.judge.witness.moves import SCORE_ROUNDING, Moves
from boxforge.verify.judge.witness.replay import Fate, Replay
from boxforge.verify.matching import Pair, allowed_distance, corner_distance, describe
from boxforge.verify.tolerance import TOLERANCES, Tolerance

_LIMITS = (Fate.OVER_LIMIT, Fate.OVER_CLASS_LIMIT)
_ONLY_THE_ORIGINAL = "is only in the original's detections"
_SPOILT = "and the move that would explain it gives other detections near it"


@dataclass(frozen=True)
class Finding:
    is_witnessed: bool
    #: The witness, or else what stands against one. It continues the name of the detection.
    detail: str


class Witnesses:
    def __init__(
        self,
        reference: Detections,
        found: Detections,
        pairs: Sequence[Pair],
        decoded: Decoded | None,
        rules: NmsRules,
        tolerance: Tolerance,
    ) -> None:
        """Without `decoded`, the reference's candidates are known only from both results."""
        own, self._rules = tolerance, rules
        if decoded:  # The reference was selected from these very values.
            rounding = min(tolerance.overlap, TOLERANCES["fp32"].overlap)
            own = replace(tolerance, score=min(tolerance.score, SCORE_ROUNDING), overlap=rounding)
        else:
            decoded = _seen_on_either_side(reference, found, pairs, tolerance)
        self._pool = pool = Candidates(decoded, reference, found, rules, tolerance)
        self._before = Replay.nearest(Moves(pool, reference, pool.of_reference, own))
        self._after = Replay.nearest(Moves(pool, found, pool.of_found, tolerance))
        self._spoilt = self._competing_with(self._after.misses, tolerance.overlap)
        # Two near candidates match each other, so a pair need not be one candidate.
        self._matched = {pool.of_reference[p.reference]: pool.of_found[p.found] for p in pairs}

    def for_extra(self, row: int) -> Finding | None:
        """None for a detection that no candidate could have become."""
        candidate = _followed(self._pool.of_found[row], self._matched)
        if candidate == NONE or self._pool.is_far[row]:
            return None
        if not self._after.kept[candidate]:
            return Finding(False, self._objection(candidate))
        if self._before.kept[candidate]:
            return Finding(False, "is not in the original's detections, and no tie explains that")
        if self._spoilt[candidate]:
            return Finding(False, f"is not in the original's detections, {_SPOILT}")
        return Finding(True, f"is gained: {self._witness(candidate, self._before, self._after)}")

    def for_missing(self, row: int) -> Finding:
        backward = {found: reference for reference, found in self._matched.items()}
        candidate = _followed(self._pool.of_reference[row], backward)
        if candidate == NONE or self._after.kept[candidate]:
            return Finding(False, _ONLY_THE_ORIGINAL)
        if not self._before.kept[candidate]:
            return Finding(False, "is kept by the original, although the rules drop it")
        if self._spoilt[candidate]:
            return Finding(False, f"{_ONLY_THE_ORIGINAL}, {_SPOILT}")
        return Finding(True, f"is lost: {self._witness(candidate, self._after, self._before)}")

    def _competing_with(self, candidates: np.ndarray, slack: float) -> np.ndarray:
        """Those that a chain of overlaps, or of classes of one anchor, joins to these."""
        pool, reached = self._pool, np.zeros(len(self._pool), bool)
        active = self._before.active | self._after.active | self._before.kept | self._after.kept
        reached[candidates], waiting = True, candidates.tolist()
        while waiting:
            candidate = waiting.pop()
            near = pool.within_reach(candidate, slack)
            near = near[active[near] | active[candidate]]
            joined = np.union1d(near, np.flatnonzero(pool.slots == pool.slots[candidate]))
            waiting += joined[~reached[joined]].tolist()
            reached[joined] = True
        return reached

    def _objection(self, candidate: int) -> str:
        rules, fate = self._rules, self._after.fate(candidate)
        if fate is Fate.SUPPRESSED:
            winner = self._after.suppressors[candidate]
            return (
                f"overlaps {self._name(winner)} by {self._overlap(candidate, winner):.3f}, "
                f"with a threshold of {rules.iou_threshold:g}"
            )
        if fate is Fate.OVER_LIMIT:
            return f"is not among the best {rules.max_det} detections"
        if fate is Fate.OVER_CLASS_LIMIT:
            return f"is not among the best {rules.max_per_class} detections of its class"
        if fate is Fate.OVER_CAP:
            return "is beyond the cap on candidates"
        return f"is below the score threshold of {rules.score_threshold:g}"

    def _witness(self, candidate: int, without: Replay, within: Replay) -> str:
        """The move that keeps it in one replay and not in the other, traced through knock-ons."""
        root, seen = candidate, {candidate}
        while (cause := self._knocked_on_by(root, without, within)) not in (NONE, *seen):
            root, without, within = cause, within, without
            seen.add(cause)
        move = self._move(root, without, within)
        return move if root == candidate else f"a knock-on of {self._name(root)}, as {move}"

    def _knocked_on_by(self, candidate: int, without: Replay, within: Replay) -> int:
        """The candidate whose own change decides this one, or NONE if a move does."""
        fate = without.fate(candidate)
        if fate is Fate.SUPPRESSED:
            winner = int(without.suppressors[candidate])
            is_direct = within.active[winner] or within.places[winner] > within.places[candidate]
            return NONE if is_direct or within.kept[winner] else winner
        if fate in _LIMITS:
            rival = self._in_its_place(candidate, without, within)
            return NONE if rival == NONE or within.fate(rival) in _LIMITS else rival
        return NONE

    def _in_its_place(self, candidate: int, without: Replay, within: Replay) -> int:
        """Of those that only `without` keeps under the same limit, the nearest in score."""
        pool, rivals = self._pool, without.kept & ~within.kept
        if without.fate(candidate) is Fate.OVER_CLASS_LIMIT:
            rivals &= pool.classes == pool.classes[candidate]
        gaps = np.abs(pool.scores - pool.scores[candidate])
        return int(min(np.flatnonzero(rivals), key=gaps.__getitem__, default=NONE))

    def _move(self, candidate: int, without: Replay, within: Replay) -> str:
        pool, rules, fate = self._pool, self._rules, without.fate(candidate)
        score = f"its score of {pool.scores[candidate]:.5f}"
        if fate is Fate.UNDER_THRESHOLD:
            return f"{score} crosses the threshold of {rules.score_threshold:g}"
        if fate is Fate.OTHER_CLASS:
            other = without.in_slot_of(candidate)
            label = pool.classes[other]
            return f"{score} changes places with {pool.scores[other]:.5f} for class {label}"
        if fate is Fate.OVER_CAP:
            return f"{score} crosses the lowest that the cap on candidates lets in"
        if fate is Fate.SUPPRESSED:
            rival = without.suppressors[candidate]
            if within.places[rival] > within.places[candidate]:
                return f"{score} changes places with {self._name(rival)}"
            return (
                f"its overlap of {self._overlap(candidate, rival):.4f} with {self._name(rival)} "
                f"crosses the threshold of {rules.iou_threshold:g}"
            )
        if (rival := self._in_its_place(candidate, without, within)) == NONE:
            return f"{score} crosses the lowest that the limit on detections lets in"
        return f"{score} changes places with {self._name(rival)} at the limit on detections"

    def _overlap(self, first: int, second: int) -> float:
        boxes = self._pool.boxes
        return float(self._pool.overlaps(boxes[first], boxes[[second]])[0])

    def _name(self, candidate: int) -> str:
        pool = self._pool
        return describe(Detections(pool.boxes, pool.scores, pool.classes), candidate)


def _followed(candidate: int, matched: dict[int, int]) -> int:
    """The one that is left over at the end of a chain of matches between unlike candidates."""
    for _ in matched:
        if candidate == NONE or candidate not in matched:
            break
        candidate = matched[candidate]
    return int(candidate)


def _seen_on_either_side(
    reference: Detections, found: Detections, pairs: Sequence[Pair], tolerance: Tolerance
) -> Decoded:
    """An extra detection is taken for a candidate that the reference dropped.

    In FP32, a tie between classes, or between two boxes of one score, is too rare to assume: that
    is what a changed class or a moved box looks like.
    """
    extra = found.take(~np.isin(np.arange(len(found)), [pair.found for pair in pairs]))
    lost = np.setdiff1d(np.arange(len(reference)), [pair.reference for pair in pairs])
    if not len(lost) or not len(extra):
        return with_detections(with_detections(None, reference), extra)
    level = np.abs(extra.scores[:, None] - reference.scores[lost]) <= tolerance.score
    same_class = extra.classes[:, None] == reference.classes[lost]
    distance = corner_distance(extra.boxes[:, None], reference.boxes[lost])
    same_box = distance <= allowed_distance(reference.boxes[lost], tolerance)
    decoded = with_detections(None, reference)
    if tolerance.decoded:
        return with_detections(decoded, extra.take(~(level & (same_class | same_box)).any(axis=1)))

    whole, tied = with_detections(decoded, extra), level & same_box & ~same_class
    if len(whole.scores) < len(reference) + len(extra):  # A class is out of all range.
        return whole
    is_anchor = np.ones(len(whole.scores), bool)
    for row in np.flatnonzero(tied.any(axis=1)):
        anchor = lost[np.where(tied[row], distance[row], np.inf).argmin()]
        if whole.scores[anchor, extra.classes[row]] == -np.inf:
            whole.scores[anchor, extra.classes[row]] = extra.scores[row]
            is_anchor[len(reference) + row] = False
    return Decoded(whole.boxes[is_anchor], whole.scores[is_anchor])
