"""Whether NMS could have kept or dropped a detection, given the reference's own candidates."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from boxforge.detections import Decoded, Detections
from boxforge.oracle.nms import overlaps
from boxforge.rules import NmsRules
from boxforge.verify.matching import allowed_distance, corner_distance
from boxforge.verify.tolerance import Tolerance

#: What float32 alone may do to a score or an overlap.
_SCORE_ROUNDING, _OVERLAP_ROUNDING = 1e-6, 1e-3
_MOST_CLASSES = 1 << 16


def row_of(detections: Detections, index: int) -> Detections:
    return detections.take(slice(index, index + 1))


def as_candidates(detections: Detections) -> Decoded:
    usable = detections.take(detections.classes >= 0)
    scores = np.zeros((len(usable), min(usable.classes.max(initial=0), _MOST_CLASSES) + 1))
    scores[np.arange(len(usable)), usable.classes.clip(0, _MOST_CLASSES)] = usable.scores
    return Decoded(usable.boxes, scores)


def tie_for(one: Detections, mirror: Excuses, lost: Detections) -> str | None:
    """Why the reference may have dropped this one, where its candidates are not known."""
    if may_tie_in_class(one, lost, mirror.tolerance):
        return "may tie with another class"
    altered = (lost.classes == one.classes) & (
        np.abs(lost.scores - one.scores) > mirror.tolerance.score
    )
    same_box = corner_distance(lost.boxes, one.boxes) <= allowed_distance(
        lost.boxes, mirror.tolerance
    )
    # A moved box looks like a rival that won a tie. In FP32 that is too rare to assume.
    moved = (lost.classes == one.classes) & ~altered & bool(mirror.tolerance.decoded)
    if (moved | altered & same_box).any() or one.scores[
        0
    ] < mirror.rules.score_threshold - _SCORE_ROUNDING:
        return None
    return mirror.excuse_for_dropping(one) if 0 <= one.classes[0] <= _MOST_CLASSES else None


def may_tie_in_class(one: Detections, others: Detections, tolerance: Tolerance) -> bool:
    """In FP32 such a tie is too rare to assume."""
    near = corner_distance(others.boxes, one.boxes) <= allowed_distance(others.boxes, tolerance)
    level = np.abs(others.scores - one.scores) <= tolerance.score
    return not tolerance.decoded and bool((near & level & (others.classes != one.classes)).any())


@dataclass(frozen=True)
class Excuses:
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

    def has_its_extras(self, index: int, reference: Detections, partner: int) -> bool:
        """They may drift as a score does, in proportion to the largest of them."""
        if self.decoded.extras is not None:
            theirs = self.decoded.extras[self.anchors_of(row_of(self.found, index))]
        elif reference.extras is not None and reference.extras.size:
            theirs = reference.extras[partner : partner + 1]
        else:
            return True
        one = row_of(self.found, index)
        if one.extras is None or one.extras.shape[1:] != theirs.shape[1:]:
            return False
        allowed = self.tolerance.score * np.abs(theirs).max(axis=1, initial=1)
        return bool((np.abs(theirs - one.extras).max(axis=1) <= allowed).any())

    def objection_to_keeping(self, index: int) -> str | None:
        one = row_of(self.found, index)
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
        if not 0 <= label < self.decoded.scores.shape[1]:
            return False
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
