"""Pairs up two sets of detections, whatever their order and however their angles are written."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from boxforge.detections import Detections
from boxforge.oracle.boxes import as_rotated
from boxforge.verify.tolerance import Tolerance

_ALONG, _ACROSS = np.array([-0.5, 0.5, 0.5, -0.5]), np.array([-0.5j, -0.5j, 0.5j, 0.5j])
_TURNS = (np.arange(4) - np.arange(4)[:, None]) % 4


@dataclass(frozen=True)
class Pair:
    reference: int
    found: int
    box_drift: float
    score_drift: float


def corner_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The most that a corner moves along an axis. Half turns and w/h swaps only renumber them."""
    with np.errstate(all="ignore"):
        moves = _corners(first)[..., None, :] - _corners(second)[..., _TURNS]
    return np.maximum(np.abs(moves.real), np.abs(moves.imag)).max(axis=-1).min(axis=-1)


def _corners(boxes: np.ndarray) -> np.ndarray:
    """As complex numbers, which take far fewer steps than matrices."""
    values = as_rotated(boxes)[..., None]
    x, y, width, height, angle = (values[..., column, :] for column in range(5))
    return x + 1j * y + (width * _ALONG + height * _ACROSS) * np.exp(1j * angle)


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

    order = np.flatnonzero(box_cost <= 1)
    order = order[np.argsort(cost[order], kind="stable")]
    listed = (one[order].tolist() for one in (rows, columns, box_drift, score_drift[rows, columns]))
    pairs, taken_rows, taken_columns = [], set(), set()
    for row, column, box, score in zip(*listed, strict=True):
        if row not in taken_rows and column not in taken_columns:
            taken_rows.add(row)
            taken_columns.add(column)
            pairs.append(Pair(row, column, box, score))
    return pairs
