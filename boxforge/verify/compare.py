"""Gives a cause to each detection that only one side has.

A difference is borderline if NMS could have produced it from the original's own pre-NMS boxes and
scores, moved by no more than the tolerance. That covers thresholds, ties and their knock-ons.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from boxforge.detections import Decoded, Detections
from boxforge.oracle.nms import overlaps
from boxforge.rules import NmsRules
from boxforge.verify.matching import Pair, allowed_distance, corner_distance, match
from boxforge.verify.tolerance import Tolerance

BORDERLINE, OUTLIER = "borderline", "outlier"
#: The causes that a run may have in small numbers.
BOUNDED = (BORDERLINE, OUTLIER)
#: What float32 alone may do to a score or an overlap.
_SCORE_ROUNDING, _OVERLAP_ROUNDING = 1e-6, 1e-3


@dataclass(frozen=True)
class Difference:
    #: moved, rescored, class changed, extras changed, missing, extra, invalid, or one of BOUNDED.
    cause: str
    detail: str
    #: The rows that it is about, among the reference's detections and among the other side's.
    reference: int | None = None
    found: int | None = None


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    differences: list[Difference]

    @property
    def has_faults(self) -> bool:
        return any(one.cause not in BOUNDED for one in self.differences)


def compare(
    reference: Detections,
    found: Detections,
    decoded: Decoded,
    rules: NmsRules,
    tolerance: Tolerance,
) -> Comparison:
    """`decoded` is the reference before NMS."""
    strict = _compare(reference, found, decoded, rules, tolerance)
    if not strict.has_faults or not tolerance.outlier_share:
        return strict
    if _compare(reference, found, decoded, rules, tolerance.for_outliers()).has_faults:
        return strict
    differences = [
        one if one.cause == BORDERLINE else replace(one, cause=OUTLIER)
        for one in strict.differences
    ]
    return Comparison(strict.pairs, differences)


def _compare(
    reference: Detections,
    found: Detections,
    decoded: Decoded,
    rules: NmsRules,
    tolerance: Tolerance,
) -> Comparison:
    pairs = match(reference, found, tolerance)
    missing = sorted(set(range(len(reference))) - {pair.reference for pair in pairs})
    extra = sorted(set(range(len(found))) - {pair.found for pair in pairs})
    judge = _Judge(found, decoded, rules, tolerance)

    differences = []
    for index in extra:
        one, partner = _row(found, index), None
        if len(judge.anchors_of(one)):
            objection = judge.objection_to_keeping(index)
            detail = objection or "is a candidate of the original's that a tie let through"
            cause = "extra" if objection else BORDERLINE
        else:
            cause, detail, partner = _alteration(one, reference, missing, tolerance)
            missing = [other for other in missing if other != partner]
        differences.append(Difference(cause, f"{_name(one)} {detail}", partner, index))
    for index in missing:
        one = _row(reference, index)
        excuse = judge.excuse_for_dropping(one)
        detail = excuse or "is only in the original's detections"
        differences.append(
            Difference(BORDERLINE if excuse else "missing", f"{_name(one)} {detail}", index)
        )
    if decoded.extras is not None:
        altered = (pair.found for pair in pairs if not judge.has_its_extras(pair.found))
        differences += [
            Difference(
                "extras changed",
                f"{_name(_row(found, index))} does not have its anchor's extras",
                found=index,
            )
            for index in altered
        ]
    return Comparison(pairs, differences)


@dataclass(frozen=True)
class _Judge:
    found: Detections
    decoded: Decoded
    rules: NmsRules
    tolerance: Tolerance

    def anchors_of(self, one: Detections) -> np.ndarray:
        """The original's anchors that could have become this detection, the nearest first."""
        label = one.classes[0]
        if not 0 <= label < self.decoded.scores.shape[1]:
            return np.zeros(0, int)
        drift = np.abs(self.decoded.scores[:, label] - one.scores[0])
        anchors = np.flatnonzero(drift <= self.tolerance.score)
        anchors = anchors[self._lead(anchors, label) >= -self.tolerance.score]
        distance = corner_distance(self.decoded.boxes[anchors], one.boxes)
        near = distance <= allowed_distance(self.decoded.boxes[anchors], self.tolerance)
        return anchors[near][np.argsort(distance[near] + drift[anchors[near]])]

    def has_its_extras(self, index: int) -> bool:
        """They may drift as a score does, in proportion to the largest of them."""
        one = _row(self.found, index)
        theirs = np.asarray(self.decoded.extras)[self.anchors_of(one)]
        if one.extras is None or one.extras.shape[1:] != theirs.shape[1:]:
            return False
        allowed = self.tolerance.score * np.abs(theirs).max(axis=1, initial=1)
        return bool((np.abs(theirs - one.extras).max(axis=1) <= allowed).any())

    def objection_to_keeping(self, index: int) -> str | None:
        one = _row(self.found, index)
        if one.scores[0] < self.rules.score_threshold - _SCORE_ROUNDING:
            return f"is below the score threshold of {self.rules.score_threshold:g}"
        if len(self.found) > self.rules.max_det:
            return f"is among more than {self.rules.max_det} detections"
        if 0 < self.rules.max_per_class < (self.found.classes == one.classes[0]).sum():
            return f"is among more than {self.rules.max_per_class} detections of its class"
        others = self.found.take(np.arange(len(self.found)) != index)
        overlap, slack = self._most_overlap(others, one), _OVERLAP_ROUNDING
        if self.rules.suppression == "fast" and overlap <= self.rules.iou_threshold + slack:
            rivals = self._rivals(one, self.tolerance.score)
            overlap, slack = self._most_overlap(rivals, one), self.tolerance.overlap
        if overlap > self.rules.iou_threshold + slack:
            return f"overlaps another by {overlap:.3f}, over {self.rules.iou_threshold:g}"
        return None

    def excuse_for_dropping(self, one: Detections) -> str | None:
        score, slack = one.scores[0], self.tolerance.score
        if score <= self.rules.score_threshold + slack:
            return "is at the score threshold"
        if len(self.found) == self.rules.max_det and score <= self.found.scores.min() + slack:
            return "is at the limit on detections"
        of_its_class = self.found.scores[self.found.classes == one.classes[0]]
        if 0 < self.rules.max_per_class == len(of_its_class) and score <= min(of_its_class) + slack:
            return "is at the limit on detections of its class"
        if self._is_at_the_cap(score, one.classes[0]):
            return "is at the cap on candidates"
        if (self._lead(self.anchors_of(one)[:1], one.classes[0]) <= slack).any():
            return "ties with another class"
        if self.rules.suppression != "none" and self._could_lose(one):
            return "lost to a box that ties with it in score, or whose overlap is at the threshold"
        return None

    def _could_lose(self, one: Detections) -> bool:
        """Under `fast`, boxes that were suppressed themselves may lead to the one that was kept."""
        slack, least = self.tolerance.score, self.rules.iou_threshold - self.tolerance.overlap
        winners = self.found.take(self.found.scores >= one.scores[0] - slack)
        waiting = self._rivals(one, -slack)
        while len(one) and len(winners):
            if self._most_overlap(winners, one) > max(least, 0):
                return True
            if self.rules.suppression != "fast":
                break
            reached = overlaps(waiting, one, self.rules).max(axis=1) > max(least, 0)
            one, waiting = waiting.take(reached), waiting.take(~reached)
        return False

    def _is_at_the_cap(self, score: float, label: int) -> bool:
        of_its_class = (self.decoded.scores[:, label] >= score - self.tolerance.score).sum()
        if 0 < self.decoded.class_cap < of_its_class:
            return True
        scores = self.decoded.scores if self.rules.multi_label else self.decoded.scores.max(axis=1)
        return (scores >= score - self.tolerance.score).sum() > self.rules.max_candidates

    def _lead(self, anchors: np.ndarray, label: int) -> np.ndarray:
        """By how much this class's score is above those that it must beat."""
        if self.rules.multi_label:
            return np.full(len(anchors), np.inf)
        scores = self.decoded.scores[anchors]
        return scores[:, label] - np.delete(scores, label, axis=1).max(axis=1, initial=-np.inf)

    def _rivals(self, one: Detections, margin: float) -> Detections:
        """The other candidates that compete with this one and are better by `margin`."""
        label = one.classes[0]
        agnostic = self.rules.class_agnostic
        scores = self.decoded.scores.max(axis=1) if agnostic else self.decoded.scores[:, label]
        anchors = np.setdiff1d(
            np.flatnonzero(scores > one.scores[0] + margin), self.anchors_of(one)[:1]
        )
        if not agnostic:
            anchors = anchors[self._lead(anchors, label) > margin]
        return Detections(
            self.decoded.boxes[anchors], scores[anchors], np.full(len(anchors), label)
        )

    def _most_overlap(self, others: Detections, one: Detections) -> float:
        if self.rules.suppression == "none":
            return 0.0
        return float(overlaps(others, one, self.rules).max(initial=0))


def _alteration(
    one: Detections, reference: Detections, missing: list[int], tolerance: Tolerance
) -> tuple[str, str, int | None]:
    """What became of which missing detection to give this one, which the original never had."""
    lost = reference.take(np.array(missing, int))
    distance = corner_distance(lost.boxes, one.boxes)
    same_box = distance <= allowed_distance(lost.boxes, tolerance)
    same_score = np.abs(lost.scores - one.scores) <= tolerance.score
    same_class = lost.classes == one.classes
    for cause, fits, detail in [
        ("class changed", same_box & ~same_class, "was class {label}"),
        ("rescored", same_box & ~same_score, "scored {score:.4f}"),
        ("moved", same_class & same_score, "has a corner {distance:.3g} px from the original's"),
    ]:
        if fits.any():
            best = int(np.where(fits, distance, np.inf).argmin())
            facts = {"label": lost.classes[best], "score": lost.scores[best]}
            return cause, detail.format(distance=distance[best], **facts), missing[best]
    return "extra", "is none of the original's candidates", None


def _row(detections: Detections, index: int) -> Detections:
    return detections.take(slice(index, index + 1))


def _name(one: Detections) -> str:
    box = ", ".join(f"{value:.4g}" for value in one.boxes[0])
    return f"class {one.classes[0]}, score {one.scores[0]:.4f}, box ({box})"
