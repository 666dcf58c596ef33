"""Scores a run against labels, one image at a time, and tells how far AP moved between two."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from boxforge._util.validators import check_choice
from boxforge.detections import Detections
from boxforge.errors import InputError
from boxforge.evaluation.average_precision import (
    METRICS,
    Tally,
    average_precision,
    mean_over_classes,
)
from boxforge.evaluation.labels import Truth
from boxforge.evaluation.matching import match
from boxforge.evaluation.shapes import as_shapes, is_upright

_COCO_LIMIT = 100
_NOTHING = np.full(1, np.nan)


@dataclass(frozen=True)
class ClassSummary:
    index: int
    name: str | None
    #: Without crowds and difficult objects.
    objects: int
    ap: float | None
    ap50: float | None
    ap75: float | None
    dota_ap50: float | None = None


@dataclass(frozen=True)
class Summary:
    """A figure is None where the labels hold nothing for it to find."""

    #: AP50:95, as are `small`, `medium` and `large`.
    ap: float | None
    ap50: float | None
    ap75: float | None
    small: float | None
    medium: float | None
    large: float | None
    #: VOC07's 11 points at IoU 0.5, for rotated boxes only.
    dota_ap50: float | None
    per_class: tuple[ClassSummary, ...]
    images: int
    objects: int
    detections: int
    #: For each image and class. 0 is no limit.
    max_detections: int
    #: How many detections the limit left out.
    over_limit: int

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "per_class": list(map(asdict, self.per_class))}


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
        found, labelled = (as_shapes(side, keep_polygons) for side in (boxes, truth.boxes))
        matches = match(found, classes[order], labelled, truth)
        self.tally.add(classes[order], scores[order], truth.classes, matches)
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
            objects=sum(summary.objects for summary in per_class),
            detections=self.tally.detections,
            max_detections=self.max_detections,
            over_limit=self._over_limit,
        )


def _figure(value: np.ndarray) -> float | None:
    return None if np.isnan(value[0]) else float(value[0])


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    #: After minus before, so a loss is negative.
    change: float
    #: The ends of the change's 95% interval.
    low: float
    high: float

    def to_json(self) -> dict[str, float]:
        return asdict(self)


def paired_change(
    before: Scorer, after: Scorer, metric: str = "ap", resamples: int = 1000, seed: int = 0
) -> Change:
    """A percentile bootstrap over images, in which both sides get the same draws.

    `metric` names a figure of `Summary`. A draw is a count for each image, so the detections are
    matched and sorted only once.
    """
    check_choice("metric", metric, METRICS)
    if resamples < 1:
        raise InputError(f"resamples must be at least 1, not {resamples}")
    if not before.tally.has_the_labels_of(after.tally):
        raise InputError("the two sides were not scored on the same images, in the same order")
    weights = _draws(before.tally.images, resamples, seed)
    first, second = (_scores(side, metric, weights) for side in (before, after))
    if np.isnan(first[0]):
        raise InputError(f"the labels hold no object that counts toward {metric}")
    changes = second - first
    drawn = changes[1:][~np.isnan(changes[1:])]  # A draw may hold only images without objects.
    low, high = np.quantile(drawn, [0.025, 0.975]) if len(drawn) else (-1, 1)
    return Change(*map(float, (first[0], second[0], changes[0], low, high)))


def _draws(images: int, resamples: int, seed: int) -> np.ndarray:
    """How often each image counts, [1 + resamples, images]. The first row is the set as it is."""
    random = np.random.default_rng(seed)
    # An image is drawn once on average. The odds of 256 times are below 1e-500.
    weights = np.ones((1 + resamples, images), np.uint8)
    for row in weights[1:] if images else ():
        row[:] = np.bincount(random.integers(images, size=images), minlength=images)
    return weights


def _scores(scorer: Scorer, metric: str, weights: np.ndarray) -> np.ndarray:
    per_class = [average_precision(ranking, metric, weights) for ranking in scorer.tally.rankings()]
    return mean_over_classes(per_class, len(weights))
