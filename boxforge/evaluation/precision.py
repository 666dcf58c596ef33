"""Average precision, with each image counted any number of times."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from boxforge.evaluation.matching import DOTA_TRIAL, TRIALS
from boxforge.evaluation.tally import Ranking

#: The trials that each figure is the mean of. Those of one figure require the same labels.
METRICS: dict[str, Sequence[int]] = {
    "ap": TRIALS["all"],
    "ap50": TRIALS["all"][:1],
    "ap75": TRIALS["all"][5:6],
    "small": TRIALS["small"],
    "medium": TRIALS["medium"],
    "large": TRIALS["large"],
    "dota_ap50": [DOTA_TRIAL],
}

# The published figures depend on how these round: a recall of 3 / 10 does not reach 3 * 0.1.
_COCO_RECALLS = np.linspace(0, 1, 101)
_VOC07_RECALLS = np.arange(11) * 0.1
_CELLS_AT_ONCE = 1 << 19


def average_precision(ranking: Ranking, metric: str, weights: np.ndarray) -> np.ndarray:
    """One class's AP for each row of weights [R, images]. It is NaN where nothing is required."""
    trials = list(METRICS[metric])
    recalls = _VOC07_RECALLS if trials == [DOTA_TRIAL] else _COCO_RECALLS
    right, excused = ranking.right[trials], ranking.excused[trials]
    # Precision only peaks at a right detection, so nothing after the last one matters.
    end = np.flatnonzero(right.any(axis=0)).max(initial=-1) + 1
    curves = [
        (np.flatnonzero(hits), np.flatnonzero(excuses[:end]))
        for hits, excuses in zip(right, excused, strict=True)
        if hits.any()
    ]
    label_images = ranking.label_images[ranking.required[trials[0]]]
    result = np.zeros(len(weights))
    step = max(_CELLS_AT_ONCE // max(int(end), len(label_images), 1), 1)
    for start in range(0, len(weights), step):
        block, total = weights[start : start + step], result[start : start + step]
        objects = block.take(label_images, axis=1).sum(axis=1, keepdims=True, dtype=np.int64)
        counts = block.take(ranking.images[:end], axis=1)
        seen = counts.cumsum(axis=1, dtype=np.int32)
        for hits, excuses in curves:
            true = counts.take(hits, axis=1).cumsum(axis=1, dtype=np.int32)
            judged = seen.take(hits, axis=1)
            if len(excuses):
                skipped = np.zeros((len(block), len(excuses) + 1), np.int32)
                counts.take(excuses, axis=1).cumsum(axis=1, dtype=np.int32, out=skipped[:, 1:])
                judged -= skipped.take(excuses.searchsorted(hits), axis=1)
            total += _interpolated(true / np.maximum(judged, 1), true, objects, recalls)
        total[objects[:, 0] == 0] = np.nan
    return result / len(trials)


def _interpolated(
    precision: np.ndarray, true: np.ndarray, objects: np.ndarray, recalls: np.ndarray
) -> np.ndarray:
    """The mean, over evenly spaced recalls, of the best precision at that recall or a greater."""
    best = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    recall = true / np.maximum(objects, 1)
    nearest = (recall * (len(recalls) - 1) + 0.5).astype(np.intp)
    reached = nearest + (recalls.take(nearest) <= recall)
    gained = reached.astype(np.float64)
    gained[:, 1:] -= reached[:, :-1]
    return np.einsum("ij,ij->i", best, gained) / len(recalls)


def mean_over_classes(values: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """Classes with nothing to find are left out. It is NaN where that is all of them."""
    table = np.reshape(values, (len(values), rows))
    with np.errstate(invalid="ignore"):
        return np.nansum(table, axis=0) / (~np.isnan(table)).sum(axis=0)
