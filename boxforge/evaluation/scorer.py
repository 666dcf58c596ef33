"""Scores a run against labels, one image at a time."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from boxforge.detections import Detections
from boxforge.errors import InputError
from boxforge.evaluation.matching import match
from boxforge.evaluation.precision import METRICS, average_precision, mean_over_classes
from boxforge.evaluation.shapes import as_shapes, is_upright
from boxforge.evaluation.summary import ClassSummary, Summary
from boxforge.evaluation.tally import Tally
from boxforge.evaluation.truth import Truth

_COCO_LIMIT = 100
_NOTHING = np.full(1, np.nan)


class Scorer:
    """`max_detections` limits each class of each image, and 0 is no limit.

    It defaults to COCO's 100 for upright boxes, and to no limit for rotated ones.
    """

    def __init__(self, rotated: bool, max_detections: int | None = None) -> None:
        if max_detections is None:
            max_detections = 0 if rotated else _COCO_LIMIT
        if max_detections < 0:
            raise InputError(f"max_detections cannot be {max_detections}: 0 is no limit")
        self.rotated, self.max_detections = rotated, max_detections
        self.tally = Tally()
        self._over_limit = 0

    def add(self, detections: Detections, truth: Truth) -> None:
        """One image, in its own pixels. Boxes may also be polygons, [N, 8] or [N, V, 2]."""
        classes = np.asarray(detections.classes)
        scores = np.asarray(detections.scores, np.float64)
        order = np.lexsort((-scores, classes))
        if self.max_detections:
            ranks = np.arange(len(order)) - classes[order].searchsorted(classes[order])
            order = order[ranks < self.max_detections]
        boxes = np.asarray(detections.boxes)[order]
        # An upright box says only how far an object reaches, so it meets the other side's bounds.
        keep_polygons = self.rotated and not is_upright(boxes) and not is_upright(truth.boxes)
        found, labelled = (as_shapes(one, keep_polygons) for one in (boxes, truth.boxes))
        outcome = match(found, classes[order], labelled, truth)
        self.tally.add(classes[order], scores[order], truth.classes, outcome)
        self._over_limit += len(classes) - len(order)

    def summary(self, names: Mapping[int, str] | None = None) -> Summary:
        once = np.ones((1, self.tally.images), np.int32)
        values: dict[str, list[np.ndarray]] = {metric: [] for metric in METRICS}
        per_class = []
        for ranking in self.tally.rankings():
            objects = int(ranking.required[METRICS["ap"][0]].sum())
            if not objects:
                continue
            for metric, column in values.items():
                applies = self.rotated or metric != "dota_ap50"
                column.append(average_precision(ranking, metric, once) if applies else _NOTHING)
            figures = (_figure(values[key][-1]) for key in ("ap", "ap50", "ap75", "dota_ap50"))
            name = (names or {}).get(ranking.label)
            per_class.append(ClassSummary(ranking.label, name, objects, *figures))
        return Summary(
            **{metric: _figure(mean_over_classes(column, 1)) for metric, column in values.items()},
            per_class=tuple(per_class),
            images=self.tally.images,
            objects=sum(one.objects for one in per_class),
            detections=self.tally.detections,
            max_detections=self.max_detections,
            over_limit=self._over_limit,
        )


def _figure(value: np.ndarray) -> float | None:
    return None if np.isnan(value[0]) else float(value[0])
