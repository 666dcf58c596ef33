"""The overlaps of float64 boxes, from the float32 kernels."""

from __future__ import annotations

import functools

import numpy as np

from boxforge.native.cpu import NativeOp
from boxforge.native.far_pairs import localised, may_overlap, unwound
from boxforge.ops import ROTATED_IOU

#: The sides for which every measure holds in float32.
SHORTEST_SIDE, LONGEST_SIDE = 1e-8, 1e9
#: As a share of a box's shorter side. Moving it this far changes an overlap by under 5e-6.
_HARMLESS_SHIFT = 1e-6
_PAIRS_AT_ONCE = 1 << 16


@functools.cache
def iou_op(pairing: str, angle: str, overlap: str) -> NativeOp:
    return NativeOp(ROTATED_IOU, {"pairing": pairing, "angle": angle, "overlap": overlap})


@np.errstate(all="ignore")
def aligned_overlaps(a: np.ndarray, b: np.ndarray, overlap: str) -> np.ndarray:
    """[N], of boxes [N, 5 or 6]."""
    pair = [boxes.astype(np.float32, "C")[None] for boxes in localised(np, a, b)]
    return iou_op("aligned", _angle_of(a), overlap)(pair)[0][0]


@np.errstate(all="ignore")
def pairwise_overlaps(a: np.ndarray, b: np.ndarray, overlap: str) -> np.ndarray:
    """[B, N, M]. A pair is measured where it lies, unless rounding harms one of its boxes."""
    (rounded_a, harmed_a), (rounded_b, harmed_b) = _rounded(a), _rounded(b)
    result = iou_op("pairwise", _angle_of(a), overlap)([rounded_a, rounded_b])[0]
    for image in np.flatnonzero(harmed_a.any(axis=1) | harmed_b.any(axis=1)):
        harmed, unharmed = np.flatnonzero(harmed_a[image]), np.flatnonzero(~harmed_a[image])
        parts = (harmed, np.arange(b.shape[1])), (unharmed, np.flatnonzero(harmed_b[image]))
        for rows, columns in parts:
            if len(rows) and len(columns):
                _measure_again(result[image], a[image], b[image], rows, columns, overlap)
    return result


def _measure_again(
    matrix: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    overlap: str,
) -> None:
    # NumPy is slow along a short last axis, so each column lies in one piece.
    a, b = np.asfortranarray(a), np.asfortranarray(b)
    partners = b.T.take(columns, axis=1).T
    height = max(_PAIRS_AT_ONCE // len(columns), 16)
    for top in range(0, len(rows), height):
        block = rows[top : top + height]
        near = may_overlap(np, a[block, None], partners, overlap)
        row, column = np.divmod(np.flatnonzero(near), len(columns))
        matrix[block if len(columns) == len(b) else np.ix_(block, columns)] = 0
        row, column = block[row], columns[column]
        first, second = a.T.take(row, axis=1).T, b.T.take(column, axis=1).T
        matrix[row, column] = aligned_overlaps(first, second, overlap)


def _rounded(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes in float32, and which of them that harms."""
    rounded = boxes.astype(np.float32)
    rounded[..., 4:] = unwound(np, boxes[..., 4:])
    x, y, width, height = (boxes[..., column] for column in range(4))
    shift = np.maximum(abs(rounded[..., 0] - x), abs(rounded[..., 1] - y))
    shorter, longer = np.minimum(width, height), np.maximum(width, height)
    is_out_of_range = (shorter < SHORTEST_SIDE) | (longer > LONGEST_SIDE)
    return rounded, (shorter > 0) & (is_out_of_range | (shift > _HARMLESS_SHIFT * shorter))


def _angle_of(boxes: np.ndarray) -> str:
    return "radians" if boxes.shape[-1] == 5 else "sin_cos"
