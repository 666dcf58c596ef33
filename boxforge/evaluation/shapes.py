"""Boxes and polygons in one form, and the pairs of them that overlap."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from boxforge.boxes import corners
from boxforge.errors import InputError

_ROWS_AT_ONCE = 128
_PAIRS_AT_ONCE = 2048


@dataclass(frozen=True)
class Shapes:
    """Bounds [N, 4] and areas, and polygons [N, V, 2] unless the bounds are what is compared."""

    bounds: np.ndarray
    areas: np.ndarray
    polygons: np.ndarray | None


def is_upright(boxes: np.ndarray) -> bool:
    return np.shape(boxes)[1:] == (4,)


@np.errstate(invalid="ignore", over="ignore")
def as_shapes(boxes: np.ndarray, keep_polygons: bool) -> Shapes:
    polygons = as_polygons(boxes)
    low, high = polygons.min(axis=1), polygons.max(axis=1)
    if not keep_polygons:
        return Shapes(np.hstack([low, high]), (high - low).prod(axis=1), None)
    polygons = _untangled(polygons)
    return Shapes(np.hstack([low, high]), np.abs(_signed_areas(polygons)), polygons)


def as_polygons(boxes: np.ndarray) -> np.ndarray:
    """From corners [N, 4], rotated boxes [N, 5], or polygons [N, 8] or [N, V, 2]."""
    boxes = np.asarray(boxes, np.float64)
    if is_upright(boxes):
        return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    if boxes.shape[1:] == (5,):
        has_area = boxes[:, 2:4].min(axis=1) > 0
        return np.where(has_area[:, None, None], corners(boxes), boxes[:, None, :2])
    if boxes.shape[1:] == (8,):
        return boxes.reshape(-1, 4, 2)
    if boxes.shape[2:] == (2,) and boxes.shape[1] >= 3:
        return boxes
    raise InputError(f"boxes must be [N, 4, 5 or 8] or polygons [N, V, 2], not {list(boxes.shape)}")


def shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area that each pair of simple polygons [N, V, 2] shares, convex or not.

    A polygon is the sum of the strips under its edges, signed by the way that each edge runs. Two
    strips share the part under min(y, y') = (y + y' - |y - y'|) / 2, and around closed outlines
    all but the last term cancel. So nothing is clipped, and touching edges are no special case.
    """
    origin = first[:, :1]
    first, second = first - origin, second - origin
    starts = first[:, :, None], second[:, None]
    ends = np.roll(starts[0], -1, axis=1), np.roll(starts[1], -1, axis=2)
    edges = list(zip(starts, ends, strict=True))
    left = np.maximum(*(np.minimum(start[..., 0], end[..., 0]) for start, end in edges))
    right = np.minimum(*(np.maximum(start[..., 0], end[..., 0]) for start, end in edges))
    near, far = (_height(*edges[0], x) - _height(*edges[1], x) for x in (left, right))
    span = np.abs(near) + np.abs(far)
    # Edges that cross have two triangles between them, and others a trapezium.
    mean_gap = np.divide(near**2 + far**2, span, out=span.copy(), where=near * far < 0) / 2
    signs = np.multiply(*(np.sign(end[..., 0] - start[..., 0]) for start, end in edges))
    return np.abs((signs * np.maximum(right - left, 0) * mean_gap).sum(axis=(1, 2))) / 2


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def overlapping_pairs(
    found: Shapes,
    found_classes: np.ndarray,
    labelled: Shapes,
    labelled_classes: np.ndarray,
    crowd: np.ndarray,
    least: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The detection, label and IoU of each pair of one class whose IoU is at least `least`.

    With a crowd, the IoU is the share of the detection that lies inside it.
    """
    parts = [(np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0))]
    for rows, columns in _neighbours(found, found_classes, labelled, labelled_classes):
        a, b = found.bounds[rows], labelled.bounds[columns]
        shared = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).prod(axis=1)
        areas = found.areas[rows]
        if found.polygons is not None and labelled.polygons is not None:
            # Polygons share no more than their bounds do. The margin is for rounding.
            close = shared >= 0.99 * least * areas
            rows, columns, areas = rows[close], columns[close], areas[close]
            shared = shared_areas(found.polygons[rows], labelled.polygons[columns])
        ious = shared / np.where(crowd[columns], areas, areas + labelled.areas[columns] - shared)
        enough = ious >= least
        parts.append((rows[enough], columns[enough], ious[enough]))
    rows, columns, ious = (np.concatenate(part) for part in zip(*parts, strict=True))
    return rows, columns, ious


def _neighbours(
    found: Shapes, found_classes: np.ndarray, labelled: Shapes, labelled_classes: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of the pairs of one class whose bounds meet, from a sweep along x."""
    usable = np.flatnonzero(np.isfinite(found.areas) & (found.areas > 0))
    usable = usable[np.argsort(found.bounds[usable, 0])]
    left, top, right, bottom = labelled.bounds.T
    for start in range(0, len(usable), _ROWS_AT_ONCE):
        rows = usable[start : start + _ROWS_AT_ONCE]
        x1, y1, x2, y2 = found.bounds[rows].T[..., None]
        columns = np.flatnonzero((left < x2.max()) & (right > x1.min()) & (labelled.areas > 0))
        meet = found_classes[rows, None] == labelled_classes[columns]
        meet &= (x1 < right[columns]) & (x2 > left[columns])
        meet &= (y1 < bottom[columns]) & (y2 > top[columns])
        row, column = np.nonzero(meet)
        for first in range(0, len(row), _PAIRS_AT_ONCE):
            batch = slice(first, first + _PAIRS_AT_ONCE)
            yield rows[row[batch]], columns[column[batch]]


def _height(start: np.ndarray, end: np.ndarray, x: np.ndarray) -> np.ndarray:
    run, rise = np.moveaxis(end - start, -1, 0)
    share = (x - start[..., 0]) / np.where(run == 0, 1, run)
    return start[..., 1] + share.clip(0, 1) * rise


def _signed_areas(polygons: np.ndarray) -> np.ndarray:
    return _cross_with_next(polygons - polygons[:, :1]).sum(axis=1) / 2


def _cross_with_next(vectors: np.ndarray) -> np.ndarray:
    following = np.roll(vectors, -1, axis=1)
    return vectors[..., 0] * following[..., 1] - vectors[..., 1] * following[..., 0]


def _untangled(polygons: np.ndarray) -> np.ndarray:
    """Four corners that were listed in a Z outline a bow tie, which turns twice each way."""
    if polygons.shape[1] != 4:
        return polygons
    turns = _cross_with_next(np.roll(polygons, -1, axis=1) - polygons)
    tangled = ((turns > 0).sum(axis=1) == 2) & ((turns < 0).sum(axis=1) == 2)
    offsets = polygons - polygons.mean(axis=1, keepdims=True)
    around = np.argsort(np.arctan2(offsets[..., 1], offsets[..., 0]), axis=1)
    order = np.where(tangled[:, None], around, np.arange(4))
    return np.take_along_axis(polygons, order[..., None], axis=1)
