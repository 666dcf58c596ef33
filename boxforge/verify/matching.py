"""Pairs up two sets of detections, whatever their order and however their angles are written."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from boxforge.detections import Detections
from boxforge.oracle.boxes import as_rotated, corners
from boxforge.verify.tolerance import Tolerance


@dataclass(frozen=True)
class Pair:
    reference: int
    found: int
    box_drift: float
    score_drift: float


def corner_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The most that a corner moves along an axis. Half turns and w/h swaps only renumber them."""
    a, b = corners(first), corners(second)
    moves = [np.abs(a - np.roll(b, turn, axis=-2)).max(axis=(-2, -1)) for turn in range(4)]
    return np.minimum.reduce(moves)


def allowed_distance(boxes: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    return tolerance.box_pixels + tolerance.box_share * as_rotated(boxes)[..., 2:4].max(axis=-1)


def match(reference: Detections, found: Detections, tolerance: Tolerance) -> list[Pair]:
    """One-to-one pairs of the same class within the tolerance, the closest first."""
    score_drift = np.abs(reference.scores[:, None] - found.scores)
    alike = (reference.classes[:, None] == found.classes) & (score_drift <= tolerance.score)
    rows, columns = np.nonzero(alike)
    box_drift = corner_distance(reference.boxes[rows], found.boxes[columns])
    box_cost = box_drift / allowed_distance(reference.boxes[rows], tolerance)
    cost = box_cost + score_drift[rows, columns] / tolerance.score

    pairs: list[Pair] = []
    free_rows, free_columns = np.ones(len(reference), bool), np.ones(len(found), bool)
    for index in sorted(np.flatnonzero(box_cost <= 1), key=cost.__getitem__):
        row, column = int(rows[index]), int(columns[index])
        if free_rows[row] and free_columns[column]:
            free_rows[row] = free_columns[column] = False
            pairs.append(
                Pair(row, column, float(box_drift[index]), float(score_drift[row, column]))
            )
    return pairs
