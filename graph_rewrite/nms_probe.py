"""Runs scenes through a model's own NMS and through the oracle's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from boxforge.detections import Detections
from boxforge.graph_rewrite.fit_head import Head
from boxforge.graph_rewrite.scenes import Scene, SceneMaker
from boxforge.graph_rewrite.tail import Arrays, Tail
from boxforge.oracle.boxes import as_rotated
from boxforge.oracle.nms import overlaps, suppress
from boxforge.oracle.overlap import polygon_iou, prob_iou
from boxforge.rules import ExportQuirks, NmsRules

_FLOAT32_STEP = 2.0**-23


@dataclass(frozen=True)
class Hypothesis:
    rules: NmsRules
    quirks: ExportQuirks

    def judge_pairs(self, first: Detections, second: Detections) -> tuple[np.ndarray, np.ndarray]:
        if self.rules.overlap == "probiou":
            overlap = prob_iou(first.boxes, second.boxes, self.quirks.epsilon)
        else:
            overlap = polygon_iou(first.boxes, second.boxes)
        return overlap, np.maximum(self.margins(first), self.margins(second))

    def margins(self, found: Detections) -> np.ndarray:
        """How far float32 rounding, of coordinates with their class offset, can move an overlap."""
        boxes = as_rotated(found.boxes)
        extent = np.abs(boxes[:, :4]).max(axis=1) + found.classes * abs(self.quirks.class_offset)
        return 2e-4 + 4 * _FLOAT32_STEP * extent / boxes[:, 2:4].min(axis=1)


class Trial:
    """A scene, without the candidates whose fate under any hypothesis hangs on rounding."""

    def __init__(self, maker: SceneMaker, scene: Scene, hypotheses: Sequence[Hypothesis]) -> None:
        found = maker.detections(scene)
        matrices: dict[Hypothesis, np.ndarray] = {}
        doubtful = np.zeros(len(found), bool)
        for key in dict.fromkeys(map(_measure_of, hypotheses)):
            matrices[key] = overlaps(found, found, key.rules, key.quirks)
            margin = np.maximum.outer(key.margins(found), key.margins(found))
            close = (np.abs(matrices[key] - key.rules.iou_threshold) < margin) & (matrices[key] > 0)
            doubtful |= np.triu(close, 1).any(axis=0)
        sure = np.flatnonzero(~doubtful)
        self.scene, self._candidates = scene.take(sure), found.take(sure)
        self._matrices = {key: matrix[np.ix_(sure, sure)] for key, matrix in matrices.items()}

    def expected(self, hypothesis: Hypothesis) -> Detections:
        passing = int((self._candidates.scores > hypothesis.rules.score_threshold).sum())
        count = min(passing, hypothesis.quirks.candidate_cap or passing)
        matrix = self._matrices[_measure_of(hypothesis)]
        classes = self._candidates.classes[:count]
        kept = suppress(classes, lambda index: matrix[index, index + 1 : count], hypothesis.rules)
        return self._candidates.take(kept)

    def disagreement(self, hypothesis: Hypothesis, observed: Detections) -> int:
        """The number of detections that only one side has."""
        expected = self.expected(hypothesis)
        same = np.abs(expected.scores[:, None] - observed.scores) < 1e-6
        same &= expected.classes[:, None] == observed.classes
        rows, columns = np.nonzero(same)
        close = np.abs(expected.boxes[rows] - observed.boxes[columns]).max(axis=1, initial=0) < 0.01
        matched = min(len(set(rows[close])), len(set(columns[close])))
        return len(expected) + len(observed) - 2 * matched


def _measure_of(hypothesis: Hypothesis) -> Hypothesis:
    """Leaves out what does not change the matrix of overlaps."""
    return replace(hypothesis, rules=replace(hypothesis.rules, suppression="none", max_det=1))


class NmsProbe:
    """The tail at one input shape, fed with scenes."""

    def __init__(self, tail: Tail, blank: Arrays, head: Head, rng: np.random.Generator) -> None:
        self._tail, self._blank, self._head = tail, blank, head
        self.batch = len(blank[head.maps[0]])
        grids = head.logits(blank, 0).grids
        self.maker = SceneMaker(head.coding, grids, head.class_count, rng)

    def feeds(self, scenes: Sequence[Scene]) -> dict[str, np.ndarray]:
        """The scenes, repeated to fill the batch."""
        made = [self.maker.maps(scene) for scene in scenes]
        images = [made[image % len(made)] for image in range(self.batch)]
        stacked = map(np.concatenate, zip(*images, strict=True))
        return {**self._blank, **dict(zip(self._head.maps, stacked, strict=True))}

    def outputs(self, scenes: Sequence[Scene]) -> dict[str, np.ndarray]:
        return self._tail.run([tensor.name for tensor in self._tail.outputs], self.feeds(scenes))
