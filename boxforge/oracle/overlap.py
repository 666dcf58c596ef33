"""Overlap measures by their textbook definitions. Arguments are [..., 4 or 5] and broadcast."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from boxforge.oracle.boxes import as_rotated, corners, rotation


@np.errstate(invalid="ignore")
def within_reach(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Whether the circles around rotated boxes meet."""
    distance = np.hypot(a[..., 0] - b[..., 0], a[..., 1] - b[..., 1])
    return 2 * distance < np.hypot(a[..., 2], a[..., 3]) + np.hypot(b[..., 2], b[..., 3])


@np.errstate(invalid="ignore")
def polygon_iou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Exact IoU, by Sutherland-Hodgman clipping and the shoelace formula."""
    a, b = as_rotated(first), as_rotated(second)
    may_touch = _has_area(a) & _has_area(b) & within_reach(a, b)
    result = np.zeros(may_touch.shape)
    if not may_touch.any():
        return result
    a, b = (one[may_touch] for one in np.broadcast_arrays(a, b))
    # Work around the origin, so that small boxes far from it keep their digits.
    b[:, :2] -= a[:, :2]
    a[:, :2] = 0
    polygon, window = corners(a), corners(b)
    for edge in range(4):
        polygon = _clip(polygon, window[:, edge], window[:, (edge + 1) % 4])
    polygon = polygon - polygon[:, :1]
    shared = _cross(polygon, np.roll(polygon, -1, axis=1)).sum(axis=1) / 2
    result[may_touch] = shared / (a[:, 2] * a[:, 3] + b[:, 2] * b[:, 3] - shared)
    return np.clip(result, 0, 1)


@np.errstate(all="ignore")
def prob_iou(first: ArrayLike, second: ArrayLike, epsilon: float = 0.0) -> np.ndarray:
    """One minus the Hellinger distance between the boxes' Gaussians.

    `epsilon` is added to the determinants that divide, as some exports do.
    """
    a, b = as_rotated(first), as_rotated(second)
    spread_a, spread_b = _covariance(a), _covariance(b)
    spread = spread_a + spread_b
    dx, dy = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    mahalanobis = (
        spread[..., 1, 1] * dx**2 - 2 * spread[..., 0, 1] * dx * dy + spread[..., 0, 0] * dy**2
    ) / (_determinant(spread) + epsilon)
    geometric_mean = np.sqrt(_determinant(spread_a) * _determinant(spread_b))
    ratio = _determinant(spread) / (4 * geometric_mean + epsilon)
    bhattacharyya = np.maximum(mahalanobis / 4 + np.log(ratio) / 2, 0)
    result = 1 - np.sqrt(1 - np.exp(-bhattacharyya))
    return np.where(_has_area(a) & _has_area(b) & np.isfinite(result), result, 0.0)


def _has_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] > 0) & (boxes[..., 3] > 0) & np.isfinite(boxes).all(axis=-1)


def _covariance(boxes: np.ndarray) -> np.ndarray:
    axes = rotation(boxes[..., 4]) * boxes[..., None, 2:4]
    return axes @ np.swapaxes(axes, -1, -2) / 12


def _determinant(matrix: np.ndarray) -> np.ndarray:
    return _cross(matrix[..., 0, :], matrix[..., 1, :])


def _cross(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return u[..., 0] * v[..., 1] - u[..., 1] * v[..., 0]


def _clip(polygon: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The part of each polygon [N, V, 2] left of a line, padded by repeating a vertex."""
    side = _cross((end - start)[:, None], polygon - start[:, None])
    next_side, next_vertex = np.roll(side, -1, axis=1), np.roll(polygon, -1, axis=1)
    inside = side >= 0
    crosses = inside != (next_side >= 0)
    share = side / np.where(crosses, side - next_side, 1)
    crossing = polygon + share[..., None] * (next_vertex - polygon)

    points = np.stack([polygon, crossing], axis=2).reshape(len(polygon), -1, 2)
    used = np.stack([inside, crosses], axis=2).reshape(len(polygon), -1)
    count = used.sum(axis=1, keepdims=True)
    slots = np.minimum(np.arange(max(count.max(), 1)), np.maximum(count - 1, 0))
    order = np.take_along_axis(np.argsort(~used, axis=1, kind="stable"), slots, axis=1)
    return np.take_along_axis(points, order[..., None], axis=1)
