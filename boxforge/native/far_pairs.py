"""Pairs of float64 boxes, made fit for the float32 kernels wherever they lie.

Each pair gets an origin and a unit of its own, so no other box has a say in its overlap.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

#: A NumPy array or a torch tensor, with the module `xp` that goes with it.
Array = Any

#: Boxes overlap only if their centres are nearer than this many of their half diagonals. ProbIoU
#: has no edge, but beyond this it is 0 even in float64.
_REACH = {"iou": 1.0, "probiou": 7.2}
#: In radians. Usual angles stay as they are.
_LARGEST_ANGLE = 16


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
