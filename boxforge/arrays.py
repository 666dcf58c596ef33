"""Rotated IoU and NMS on NumPy arrays."""

from __future__ import annotations

import bisect
import math
import sys
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from boxforge._util.spelling import checks_keywords
from boxforge.errors import InputError, reason_of
from boxforge.native.float64_iou import aligned_overlaps, iou_op, pairwise_overlaps
from boxforge.native.list_nms import ListRules, float32_nms, float64_nms
from boxforge.ops import ROTATED_IOU
from boxforge.ops.rotated_iou import PairLayout

#: The bits of the smallest normal float32. Greater bits are greater numbers.
_LOWEST_RANK = 1 << 23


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
    overlap = ROTATED_IOU.attribute("overlap").check(overlap)
    if _fits_float32(first) and _fits_float32(second):
        pair = [boxes.astype(np.float32, copy=False) for boxes in (first, second)]
        return iou_op(layout.pairing, layout.angle, overlap)(pair)[0].reshape(layout.result)
    first, second = (boxes.astype(np.float64, copy=False) for boxes in (first, second))
    if aligned:
        return aligned_overlaps(first[0], second[0], overlap).reshape(layout.result)
    return pairwise_overlaps(first, second, overlap).reshape(layout.result)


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
    count = len(rows)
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

    most = count if max_det is None else min(count, int(max_det))
    rules = ListRules(float(iou_threshold), most, str(overlap), str(suppression))
    if merits.dtype.kind == "f" and _fits_float32(merits):
        merits = merits.astype(np.float32, copy=False)
    else:
        merits, floor = _ranks(merits, floor), 0.0
    if _fits_float32(rows):
        return float32_nms(rows.astype(np.float32, copy=False), merits, groups, floor, rules)
    return float64_nms(rows.astype(np.float64, copy=False), merits, groups, floor, rules)


def _fits_float32(array: np.ndarray) -> bool:
    return array.itemsize <= (4 if array.dtype.kind == "f" else 2)


def _ranks(scores: np.ndarray, floor: Any) -> np.ndarray:
    """Positive float32 numbers in the order of the scores, and 0 for those that do not pass."""
    distinct, ranks = np.unique(scores, return_inverse=True)
    # Python compares integers with floats exactly, where NumPy would round both.
    floor = floor.item() if isinstance(floor, np.generic) else floor
    first_passing = bisect.bisect_left(distinct, True, key=lambda score: not score.item() <= floor)
    passing = (ranks >= first_passing) & np.isfinite(scores)
    return np.where(passing, ranks + _LOWEST_RANK, 0).astype(np.int32).view(np.float32)


def _numbers(name: str, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {reason_of(error)}") from None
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
    if (groups == labels).all():
        return groups
    if not (np.isfinite(labels) & (labels == labels.round())).all():
        raise InputError("classes must be whole numbers")
    return np.unique(labels, return_inverse=True)[1].astype(np.int32)
