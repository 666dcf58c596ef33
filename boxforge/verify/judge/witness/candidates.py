"""What could enter the selection on one image, and which of it each side kept."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from boxforge.arrays import rotated_iou
from boxforge.boxes import as_rotated
from boxforge.detections import Decoded, Detections
from boxforge.rules import NmsRules
from boxforge.verify.matching import allowed_distance, corner_distance, level_along_x
from boxforge.verify.tolerance import TOLERANCES, Tolerance

#: In place of a candidate, for a detection that none could have become.
NONE = -1
_MOST_CLASSES = 1 << 16


class Candidates:
    """Pairs of an anchor and a class that are candidates, or could be within the tolerance."""

    def __init__(
        self,
        decoded: Decoded,
        reference: Detections,
        found: Detections,
        rules: NmsRules,
        tolerance: Tolerance,
    ) -> None:
        self.rules, self.class_cap = rules, decoded.class_cap
        decoded = replace(
            decoded, scores=np.where(np.isfinite(decoded.scores), decoded.scores, -np.inf)
        )
        exact = TOLERANCES["fp32"]
        if ((own := _anchors_of(reference, decoded, rules, exact)) == NONE).any():
            decoded = with_detections(decoded, reference.take(own == NONE))
            own = _anchors_of(reference, decoded, rules, exact)
        other = _anchors_of(found, decoded, rules, tolerance)
        #: The found detections that are beyond the tolerance from every candidate. An outlier
        #: still stands for its candidate, or its neighbours could not be replayed.
        self.is_far = other == NONE
        if self.is_far.any() and tolerance.outlier_factor > 1:
            other = _anchors_of(found, decoded, rules, tolerance, tolerance.for_outliers())
        sides = (own, reference.classes), (other, found.classes)
        scores = decoded.scores
        to_beat = scores if rules.multi_label else scores.max(axis=1, keepdims=True)
        to_beat, slack = np.broadcast_to(to_beat, scores.shape), tolerance.score
        threshold = np.float32(rules.score_threshold)
        if min(len(reference), len(found)) >= rules.max_det > 0:
            threshold = min(reference.scores.min(), found.scores.min())
        possible = (scores + slack > threshold) & (scores + slack >= to_beat - slack)
        # A wide tolerance could lift every score of zero, and those explain nothing.
        possible &= (scores > min(slack, threshold)) | (to_beat - slack > threshold)
        for anchors, classes in sides:
            possible[anchors[anchors != NONE], classes[anchors != NONE]] = True

        self.anchors, self.classes = np.nonzero(possible)
        self.boxes = decoded.boxes[self.anchors]
        self.scores = scores[possible].astype(np.float64)
        #: The score that it must reach to be its anchor's class.
        self.to_beat = to_beat[possible].astype(np.float64)
        #: Whether it is that class as the scores stand.
        self.leads = (scores.argmax(axis=1)[self.anchors] == self.classes) | rules.multi_label
        #: Of the candidates with one slot, only one can enter.
        self.slots = np.arange(len(self)) if rules.multi_label else self.anchors
        keys, width = self.anchors * scores.shape[1] + self.classes, scores.shape[1]
        #: The candidate that each of a side's detections is, or NONE.
        self.of_reference, self.of_found = (
            np.where(anchors == NONE, NONE, keys.searchsorted(anchors * width + classes))
            for anchors, classes in sides
        )
        self._rivals: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.scores)

    def rivals(self, candidate: int) -> tuple[np.ndarray, np.ndarray]:
        """Those that compete with it, itself included, and their boxes as `overlaps` takes them."""
        label = 0 if self.rules.class_agnostic else int(self.classes[candidate])
        if label not in self._rivals:
            competing = (self.classes == label) | self.rules.class_agnostic
            rows = np.flatnonzero(competing & (self.rules.suppression != "none"))
            self._rivals[label] = rows, _as_float32(self.boxes[rows])
        return self._rivals[label]

    def overlaps(self, box: np.ndarray, others: np.ndarray) -> np.ndarray:
        own, others = _as_float32(box[None]), _as_float32(others)
        return rotated_iou(own, others, overlap=self.rules.overlap)[0]

    def within_reach(self, candidate: int, slack: float) -> np.ndarray:
        """The rivals that it suppresses, or would if their overlap rose by `slack`."""
        rows, boxes = self.rivals(candidate)
        overlaps = self.overlaps(self.boxes[candidate], boxes)
        return rows[overlaps > max(self.rules.iou_threshold - slack, 0)]


def with_detections(decoded: Decoded | None, detections: Detections) -> Decoded:
    """Each detection becomes one more anchor, of which only that score is known."""
    usable = detections.take((detections.classes >= 0) & (detections.classes < _MOST_CLASSES))
    count, width = decoded.scores.shape if decoded else (0, 1)
    scores = np.full((count + len(usable), max(width, usable.classes.max(initial=0) + 1)), -np.inf)
    scores[count + np.arange(len(usable)), usable.classes] = usable.scores
    if not decoded or not count:
        return Decoded(usable.boxes, scores)
    scores[:count, :width] = decoded.scores
    boxes = np.vstack([decoded.boxes, usable.boxes]) if len(usable) else decoded.boxes
    return Decoded(boxes, scores, class_cap=decoded.class_cap)


def sources_of(
    detections: Detections, decoded: Decoded, rules: NmsRules, tolerance: Tolerance
) -> tuple[np.ndarray, np.ndarray]:
    """Each detection's row with each anchor that could have become it, the nearest pairs first."""
    anchors, rows = level_along_x(decoded.boxes, detections.boxes, tolerance)
    known = (detections.classes[rows] >= 0) & (detections.classes[rows] < decoded.scores.shape[1])
    anchors, rows = anchors[known], rows[known]
    scores = detections.scores[rows]
    drift = np.abs(decoded.scores[anchors, detections.classes[rows]] - scores)
    fits = drift <= tolerance.score
    if not rules.multi_label:
        fits &= np.fmax.reduce(decoded.scores, axis=1)[anchors] - tolerance.score <= scores
    anchors, rows, drift = anchors[fits], rows[fits], drift[fits]
    boxes = decoded.boxes[anchors]
    distance = corner_distance(boxes, detections.boxes[rows]) / allowed_distance(boxes, tolerance)
    order = np.lexsort((anchors, rows, distance + drift / tolerance.score))
    order = order[distance[order] <= 1]
    return rows[order], anchors[order]


def _anchors_of(
    detections: Detections, decoded: Decoded, rules: NmsRules, *tolerances: Tolerance
) -> np.ndarray:
    """Within the first tolerance that gives one. No candidate serves two detections."""
    labels = detections.classes.tolist() if rules.multi_label else [0] * len(detections)
    chosen, taken = [NONE] * len(detections), set()
    for tolerance in tolerances:
        rows, anchors = sources_of(detections, decoded, rules, tolerance)
        for row, anchor in zip(rows.tolist(), anchors.tolist(), strict=True):
            if chosen[row] == NONE and (anchor, labels[row]) not in taken:
                chosen[row] = anchor
                taken.add((anchor, labels[row]))
    return np.array(chosen, int)


@np.errstate(all="ignore")
def _as_float32(boxes: np.ndarray) -> np.ndarray:
    is_ready = boxes.dtype == np.float32 and boxes.shape[1] == 5
    return boxes if is_ready else as_rotated(boxes).astype(np.float32)
