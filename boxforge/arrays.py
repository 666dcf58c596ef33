"""Rotated IoU and NMS on NumPy arrays."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from boxforge.errors import BoxforgeError, InputError, first_line
from boxforge.native.cpu import NativeOp, cpu_library, native_array
from boxforge.native.library import address_of, last_error
from boxforge.ops import NMS, ROTATED_IOU
from boxforge.ops.rotated_iou import PairLayout
from boxforge.spelling import checks_keywords

_FLOAT32 = np.dtype(np.float32)


@checks_keywords()
def rotated_iou(
    a: ArrayLike, b: ArrayLike, aligned: bool = False, *, overlap: str = "iou"
) -> np.ndarray:
    """The float32 overlaps [..., N, M] of boxes [..., N, 5] and [..., M, 5].

    A box is (cx, cy, w, h, radians), or (cx, cy, w, h, sin, cos). With `aligned`, each box meets
    only the one in its own row, and the result is [..., N]. `overlap` is "iou" or "probiou".
    """
    first, second = _boxes("a", a), _boxes("b", b)
    if first.shape == (0,) or second.shape == (0,):
        columns = max(first.shape[-1], second.shape[-1]) or 5
        first, second = (x.reshape(0, columns) if x.shape == (0,) else x for x in (first, second))
    layout = PairLayout.of(first.shape, second.shape, aligned)
    first, second = first.reshape(layout.a), second.reshape(layout.b)
    if aligned:  # Each pair is an image of its own.
        pairs = _as_float32([one.swapaxes(0, 1) for one in (first, second)])
        first, second = (one.swapaxes(0, 1) for one in pairs)
    else:
        first, second = _as_float32([first, second])
    op = _iou_op(layout.pairing, layout.angle, ROTATED_IOU.attribute("overlap").check(overlap))
    return op([first, second])[0].reshape(layout.result)


@checks_keywords()
def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float,
    *,
    classes: ArrayLike | None = None,
    score_threshold: float | None = None,
    max_det: int | None = None,
    overlap: str = "iou",
    suppression: str = "greedy",
) -> np.ndarray:
    """The int64 indices of the boxes that are kept, best first.

    `boxes` are [N, 4] corners or [N, 5] (cx, cy, w, h, radians), and `scores` are [N]. With integer
    `classes` [N], only boxes of one class suppress each other.
    """
    rows, merits = _boxes("boxes", boxes), _numbers("scores", scores)
    if rows.shape == (0,):
        rows = rows.reshape(0, 4)
    if rows.ndim != 2 or rows.shape[1] not in (4, 5):
        raise InputError(f"boxes must have shape [N, 4] or [N, 5], not {list(rows.shape)}")
    count, columns = rows.shape
    _check_one_for_each_box("scores", merits, count)
    groups = None if classes is None else _groups(classes, count)
    if not (isinstance(iou_threshold, (float, Real)) and 0 <= iou_threshold <= 1):
        raise InputError(f"iou_threshold must be a number from 0 to 1, not {iou_threshold!r}")
    floor = -math.inf if score_threshold is None else score_threshold
    if not isinstance(floor, (float, Real)) or floor != floor:
        raise InputError(f"score_threshold must be a number, not {score_threshold!r}")
    if abs(floor) > sys.float_info.max:  # An integer may be too large to convert.
        floor = math.inf if floor > 0 else -math.inf
    if max_det is not None and not (isinstance(max_det, Integral) and max_det >= 0):
        raise InputError(f"max_det must be an integer, and not negative: {max_det!r}")

    merits = native_array(_rounded(merits))
    if rows.dtype != _FLOAT32:
        (rows,) = _as_float32([np.where(merits[:, None] > _rounded(np.array(floor)), rows, np.nan)])
    rows = native_array(rows)
    kept = np.empty(count if max_det is None else min(count, max_det), np.int64)
    library = cpu_library()
    found = library.bf_cpu_nms(
        *(address_of(rows), address_of(merits), None if groups is None else address_of(groups)),
        *(count, columns, iou_threshold, floor, len(kept)),
        *(_choice("overlap", str(overlap)), _choice("suppression", str(suppression))),
        address_of(kept),
    )
    if found < 0:
        raise BoxforgeError(last_error(library))
    return kept[:found].copy()


@functools.cache
def _iou_op(pairing: str, angle: str, overlap: str) -> NativeOp:
    return NativeOp(ROTATED_IOU, {"pairing": pairing, "angle": angle, "overlap": overlap})


@functools.cache
def _choice(name: str, value: str) -> int:
    attribute = NMS.attribute(name)
    return attribute.choices.index(attribute.check(value))


def _numbers(name: str, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {first_line(error)}") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _boxes(name: str, given: Any) -> np.ndarray:
    array = _numbers(name, given)
    if array.ndim == 0:
        raise InputError(f"{name} must be an array of boxes, not one number")
    return array


def _check_one_for_each_box(name: str, array: np.ndarray, count: int) -> None:
    if array.shape != (count,):
        raise InputError(f"{name} must have shape [{count}], not {list(array.shape)}")


def _groups(classes: ArrayLike, count: int) -> np.ndarray:
    labels = _numbers("classes", classes)
    _check_one_for_each_box("classes", labels, count)
    with np.errstate(invalid="ignore"):
        groups = labels.astype(np.int32)
    if (groups != labels).any():
        raise InputError("classes must be whole numbers that fit 32 bits")
    return groups


def _rounded(array: np.ndarray) -> np.ndarray:
    if array.dtype == _FLOAT32:
        return array
    with np.errstate(over="ignore"):
        return array.astype(_FLOAT32)


@np.errstate(invalid="ignore", over="ignore")
def _as_float32(lists: Sequence[np.ndarray]) -> list[np.ndarray]:
    """With wider types, each image first moves toward the origin, so map coordinates keep digits.

    Boxes that overlap nothing, such as rows of padding, have no say in how far.
    """
    if all(one.dtype == _FLOAT32 or one.dtype.itemsize <= 2 for one in lists):
        return [_rounded(one) for one in lists]
    boxes = np.concatenate(lists, axis=-2, dtype=np.float64)
    upright = boxes.shape[-1] == 4
    sizes = np.abs(boxes[..., 2:4] - boxes[..., :2]) if upright else boxes[..., 2:4]
    usable = np.isfinite(boxes).all(axis=-1, keepdims=True) & (sizes > 0).all(
        axis=-1, keepdims=True
    )
    low = boxes[..., :2].min(axis=-2, keepdims=True, where=usable, initial=np.inf)
    high = boxes[..., :2].max(axis=-2, keepdims=True, where=usable, initial=-np.inf)
    origin = np.where(low <= high, np.clip(0, low, high), 0)
    boxes[..., : 2 + 2 * upright] -= np.tile(origin, 1 + upright)
    ends = np.cumsum([one.shape[-2] for one in lists])
    return np.split(boxes.astype(_FLOAT32), ends[:-1], axis=-2)
