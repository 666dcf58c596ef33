"""The overlaps of float64 boxes, from the float32 kernels, wherever the boxes lie.

Each pair gets an origin and a unit of its own, so no other box has a say in its overlap.
"""

from __future__ import annotations

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np

from boxforge.native.cpu import NativeOp
from boxforge.ops import ROTATED_IOU

#: A NumPy array or a torch tensor, with the module `xp` that goes with it.
Array = Any

#: Boxes overlap only if their centres are nearer than this many of their half diagonals. ProbIoU
#: has no edge, but beyond this it is 0 even in float64.
_REACH = {"iou": 1.0, "probiou": 7.2}
#: In radians. Usual angles stay as they are.
_LARGEST_ANGLE = 16

#: The sides for which every measure holds in float32.
SHORTEST_SIDE, LONGEST_SIDE = 1e-8, 1e9
#: As a share of a box's shorter side. Moving it this far changes an overlap by under 5e-6.
_HARMLESS_SHIFT = 1e-6
_PAIRS_AT_ONCE = 1 << 16


def reach_of(xp: ModuleType, boxes: Array, overlap: str) -> Array:
    """Of rotated boxes [..., 5 or 6]. Two can only overlap within the sum of theirs."""
    return xp.hypot(boxes[..., 2], boxes[..., 3]) * (_REACH[overlap] / 2)


def may_overlap(xp: ModuleType, a: Array, b: Array, overlap: str) -> Array:
    """For rotated boxes that broadcast against each other."""
    reach = reach_of(xp, a, overlap) + reach_of(xp, b, overlap)
    return (abs(a[..., 0] - b[..., 0]) <= reach) & (abs(a[..., 1] - b[..., 1]) <= reach)


def localised(xp: ModuleType, a: Array, b: Array) -> tuple[Array, Array]:
    """Rotated boxes of one shape, with each of `a` at the origin and about 1 in size."""
    size = xp.maximum(a[..., 2:3], a[..., 3:4])
    size = xp.where((size > 0) & (size < math.inf), size, 1.0)
    # A power of two costs no digit. As an integer, its exponent takes no part in a gradient.
    unit = xp.exp2(xp.zeros_like(size) + xp.frexp(size)[1] - 1)

    def moved(boxes: Array) -> Array:
        lengths = [(boxes[..., :2] - a[..., :2]) / unit, boxes[..., 2:4] / unit]
        return xp.concatenate([*lengths, unwound(xp, boxes[..., 4:])], axis=-1)

    return moved(a), moved(b)


def unwound(xp: ModuleType, angles: Array) -> Array:
    """The columns after a box's sides, without the whole turns that would cost float32 digits."""
    if angles.shape[-1] != 1:
        return angles
    turns = xp.round(angles / math.tau)
    return xp.where(abs(angles) > _LARGEST_ANGLE, angles - turns * math.tau, angles)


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
