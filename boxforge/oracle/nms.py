"""Candidate selection and suppression, one candidate at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from boxforge.boxes import as_rotated
from boxforge.detections import Decoded, Detections
from boxforge.oracle.overlap import polygon_iou, prob_iou, within_reach
from boxforge.rules import ExportQuirks, NmsRules

NO_QUIRKS = ExportQuirks()
#: NumPy takes as long to start a call as to measure thousands of pairs, so rows come in blocks.
_PAIRS_IN_A_BLOCK = 65_536


def candidates(decoded: Decoded, rules: NmsRules, logits: np.ndarray | None = None) -> Detections:
    """Each anchor's best class, or each of its classes, that passes the threshold; best first.

    `logits`, where given, order the scores that the sigmoid has rounded to one value.
    """
    passing = np.isfinite(decoded.scores) & (decoded.scores > np.float32(rules.score_threshold))
    merit = np.where(passing, decoded.scores if logits is None else logits, -np.inf)
    passing &= merit > -np.inf
    if not rules.multi_label:
        passing &= merit.argmax(axis=1)[:, None] == np.arange(merit.shape[1])
    anchors, classes = np.argwhere(passing)[np.argsort(-merit[passing], kind="stable")].T
    if decoded.class_cap:
        best = [np.flatnonzero(classes == label)[: decoded.class_cap] for label in set(classes)]
        kept = np.sort(np.concatenate([np.zeros(0, int), *best]))
        anchors, classes = anchors[kept], classes[kept]
    boxes = decoded.boxes[anchors, classes] if decoded.boxes.ndim == 3 else decoded.boxes[anchors]
    return Detections(boxes, decoded.scores[anchors, classes], classes, anchors)


def within_caps(ordered: Detections, rules: NmsRules, quirks: ExportQuirks) -> np.ndarray:
    """The positions of the ordered candidates that enter suppression."""
    positions = np.arange(len(ordered))
    if quirks.anchor_cap:
        anchors, firsts = np.unique(np.asarray(ordered.anchors), return_index=True)
        best = anchors[np.argsort(firsts)[: quirks.anchor_cap]]
        positions = positions[np.isin(np.asarray(ordered.anchors), best)]
    return positions[: quirks.candidate_cap or rules.max_candidates]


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
    measure = (
        partial(prob_iou, epsilon=quirks.epsilon) if rules.overlap == "probiou" else polygon_iou
    )
    if measure is polygon_iou:
        compared &= within_reach(a[:, None], b[None])
    # ProbIoU's work is mostly for each box, which a list of pairs would repeat.
    elif 6 * np.count_nonzero(compared) > compared.size:
        return np.where(compared, measure(a[:, None], b[None]), 0.0)
    rows, columns = np.nonzero(compared)
    result = np.zeros(compared.shape)
    result[rows, columns] = measure(a[rows], b[columns])
    return result


def suppress(
    classes: np.ndarray, overlaps_with_later: Callable[[int], np.ndarray], rules: NmsRules
) -> np.ndarray:
    """Which of the ordered candidates, of these classes, are kept."""
    suppressed = np.zeros(len(classes), bool)
    kept: list[int] = []
    survivors: Counter[int] = Counter()
    for index, label in enumerate(classes):
        if 0 < rules.max_per_class <= survivors[label] and not rules.class_agnostic:
            continue  # It could only suppress boxes of its own class, which is full.
        if not suppressed[index]:
            survivors[label] += 1
            if not 0 < rules.max_per_class < survivors[label]:
                kept.append(index)
        if len(kept) == rules.max_det:
            break
        if rules.suppression == "fast" or (rules.suppression == "greedy" and not suppressed[index]):
            suppressed[index + 1 :] |= overlaps_with_later(index) > np.float32(rules.iou_threshold)
    return np.array(kept, int)


def nms(ordered: Detections, rules: NmsRules, quirks: ExportQuirks = NO_QUIRKS) -> Detections:
    """The detections among `ordered`, the result of `candidates`."""
    capped = ordered.take(within_caps(ordered, rules, quirks))
    usable = capped.take(np.isfinite(capped.boxes).all(axis=1))
    height = min(1 + _PAIRS_IN_A_BLOCK // max(len(usable), 1), 32)

    struck = np.zeros(len(usable), bool)

    @lru_cache(maxsize=1)
    def block(top: int) -> np.ndarray:
        """Zero for the candidates that are already suppressed, and for those that cannot do it."""
        rows = np.flatnonzero(~struck[top : top + height] | (rules.suppression == "fast"))
        later = np.flatnonzero(~struck[top + 1 :])
        matrix = np.zeros((height, len(usable) - top - 1))
        pairs = usable.take(top + rows), usable.take(top + 1 + later)
        matrix[np.ix_(rows, later)] = overlaps(*pairs, rules, quirks)
        return matrix

    def overlaps_with_later(index: int) -> np.ndarray:
        row = index % height
        found = block(index - row)[row, row:]
        struck[index + 1 :] |= found > np.float32(rules.iou_threshold)
        return found

    return usable.take(suppress(usable.classes, overlaps_with_later, rules))
