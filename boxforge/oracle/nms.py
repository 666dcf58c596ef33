"""Candidate selection and suppression, one candidate at a time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from boxforge.detections import Decoded, Detections
from boxforge.oracle.boxes import as_rotated
from boxforge.oracle.overlap import polygon_iou, prob_iou
from boxforge.rules import ExportQuirks, NmsRules

NO_QUIRKS = ExportQuirks()


def candidates(
    decoded: Decoded, score_threshold: float, logits: np.ndarray | None = None
) -> Detections:
    """Each anchor's best class where it passes the threshold, best first.

    `logits`, where given, order the scores that the sigmoid has rounded to one value.
    """
    merit = decoded.scores if logits is None else logits
    merit = np.where(np.isnan(merit), -np.inf, merit)
    classes, best = merit.argmax(axis=1), merit.max(axis=1)
    scores = decoded.scores[np.arange(len(classes)), classes]
    passing = np.flatnonzero(scores > np.float32(score_threshold))
    anchors = passing[np.argsort(-best[passing], kind="stable")]
    return Detections(decoded.boxes[anchors], scores[anchors], classes[anchors], anchors)


def overlaps(
    first: Detections, second: Detections, rules: NmsRules, quirks: ExportQuirks = NO_QUIRKS
) -> np.ndarray:
    """The matrix of overlaps, zero where the rules keep two classes apart."""
    a, b = as_rotated(first.boxes).copy(), as_rotated(second.boxes).copy()
    a[:, :2] += first.classes[:, None] * quirks.class_offset
    b[:, :2] += second.classes[:, None] * quirks.class_offset
    compared = first.classes[:, None] == second.classes[None]
    if rules.class_agnostic or quirks.class_offset:
        compared[:] = True
    rows, columns = np.nonzero(compared)
    result = np.zeros(compared.shape)
    if rules.overlap == "probiou":
        result[rows, columns] = prob_iou(a[rows], b[columns], quirks.epsilon)
    else:
        result[rows, columns] = polygon_iou(a[rows], b[columns])
    return result


def suppress(
    count: int, overlaps_with_later: Callable[[int], np.ndarray], rules: NmsRules
) -> np.ndarray:
    """Which of `count` ordered candidates are kept."""
    suppressed = np.zeros(count, bool)
    kept: list[int] = []
    for index in range(count):
        if not suppressed[index]:
            kept.append(index)
        if len(kept) == rules.max_det:
            break
        if rules.suppression == "fast" or (rules.suppression == "greedy" and not suppressed[index]):
            suppressed[index + 1 :] |= overlaps_with_later(index) > np.float32(rules.iou_threshold)
    return np.array(kept, int)


def nms(ordered: Detections, rules: NmsRules, quirks: ExportQuirks = NO_QUIRKS) -> Detections:
    """The detections among `ordered`, the result of `candidates`."""
    capped = ordered.take(slice(0, quirks.candidate_cap or rules.max_candidates))
    usable = capped.take(np.isfinite(capped.boxes).all(axis=1))

    def overlaps_with_later(index: int) -> np.ndarray:
        one, later = usable.take(slice(index, index + 1)), usable.take(slice(index + 1, None))
        return overlaps(one, later, rules, quirks)[0]

    return usable.take(suppress(len(usable), overlaps_with_later, rules))
