"""Pairs up two sets of detections, whatever their order and however their angles are written."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from boxforge.boxes import as_rotated
from boxforge.detections import Detections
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
    rows, columns = level_along_x(reference.boxes, found.boxes, tolerance)
    score_drift = np.abs(reference.scores[rows] - found.scores[columns])
    alike = (reference.classes[rows] == found.classes[columns]) & (score_drift <= tolerance.score)
    rows, columns, score_drift = rows[alike], columns[alike], score_drift[alike]
    box_drift = corner_distance(reference.boxes[rows], found.boxes[columns])
    box_cost = box_drift / allowed_distance(reference.boxes[rows], tolerance)
    cost = box_cost + score_drift / tolerance.score

    order = np.flatnonzero(box_cost <= 1)
    order = order[np.lexsort((columns[order], rows[order], cost[order]))]
    listed = (values[order].tolist() for values in (rows, columns, box_drift, score_drift))
    pairs, taken_rows, taken_columns = [], set(), set()
    for row, column, box, score in zip(*listed, strict=True):
        if row not in taken_rows and column not in taken_columns:
            taken_rows.add(row)
            taken_columns.add(column)
            pairs.append(Pair(row, column, box, score))
    return pairs


@np.errstate(all="ignore")
def level_along_x(
    reference: np.ndarray, found: np.ndarray, tolerance: Tolerance
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs that could match, without forming all: no centre moves more than its corners."""
    centres, others = (as_rotated(boxes)[:, 0] for boxes in (reference, found))
    reach = np.abs(allowed_distance(reference, tolerance)) * 1.01 + np.abs(centres) * 1e-6
    order = np.argsort(others)
    first = np.searchsorted(others[order], centres - reach)
    counts = (np.searchsorted(others[order], centres + reach, "right") - first).clip(0)
    rows = np.repeat(np.arange(len(centres)), counts)
    return rows, order[np.arange(len(rows)) + (first + counts - np.cumsum(counts))[rows]]


def mutually_nearest(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns that are each other's cheapest. An infinite cost is no pair."""
    rows, columns = np.arange(len(costs)), costs.argmin(axis=1)
    mutual = (costs.argmin(axis=0)[columns] == rows) & np.isfinite(costs[rows, columns])
    return rows[mutual], columns[mutual]


def nearest_in_turn(costs: np.ndarray) -> Iterator[tuple[int, int]]:
    """Each row takes the cheapest column that is left. An infinite cost is no pair."""
    left = costs.copy()
    for row, own in enumerate(left):
        if np.isfinite(own).any():
            yield row, (column := int(own.argmin()))
            left[:, column] = np.inf


def describe(detections: Detections, row: int) -> str:
    box = ", ".join(f"{value:.4g}" for value in detections.boxes[row])
    return f"class {detections.classes[row]}, score {detections.scores[row]:.4f}, box ({box})"
