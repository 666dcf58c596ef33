"""How far AP moved between two runs on the same images, and how sure that is."""

from __future__ import annotations

from dataclasses import asdict, dataclass

import numpy as np

from boxforge._util.validators import check_choice
from boxforge.errors import InputError
from boxforge.evaluation.precision import METRICS, average_precision, mean_over_classes
from boxforge.evaluation.scorer import Scorer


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
    per_class = [average_precision(one, metric, weights) for one in scorer.tally.rankings()]
    return mean_over_classes(per_class, len(weights))
