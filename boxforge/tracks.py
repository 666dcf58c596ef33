"""Smoothing one track of rotated boxes, whose angles wrap around and whose sides may swap."""

from __future__ import annotations

import math
from collections import deque
from numbers import Integral, Real

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from boxforge._util.spelling import checks_keywords
from boxforge.errors import InputError

_QUARTER_TURN = math.pi / 2
#: Sums of distances that differ by less than this share of the period are a tie.
_TIE = 1e-9
#: Enough earlier frames to outvote one outlier.
_FRAMES_COMPARED = 3
#: Radians for each unit of log aspect. From an aspect of 1.5, the shape outweighs the angle.
_ASPECT_WEIGHT = 2.0


@checks_keywords()
def smooth_angles(angles: ArrayLike, window: int = 5, period: float = math.pi) -> np.ndarray:
    """Each of one track's angles [N], replaced by the circular median of the frames around it.

    Angles that differ by `period` are the same. Every result is one of its window's own values,
    so it stays in the input's range, wrapped or not. An even `window` grows by one, to have a
    centre. NaN marks a missed frame: it stays NaN, and has no vote. A steady rotation of less than
    `period / window` a frame is returned unchanged, also at the ends and beside missed frames.
    """
    values = _checked("angles", angles, ())
    if isinstance(window, bool) or not isinstance(window, Integral) or window < 1:
        raise InputError(f"window must be a positive integer, not {window!r}")
    if not isinstance(period, Real) or not 0 < float(period) < math.inf:
        raise InputError(f"period must be a positive number, not {period!r}")
    seen = np.flatnonzero(~np.isnan(values))
    if len(seen) < 3:
        return values
    reach, period = min(int(window) // 2, len(values)), float(period)
    # The frame itself comes first and then its nearest neighbours, who thus win ties.
    offsets = np.array(sorted(range(-reach, reach + 1), key=abs))
    padded = np.pad(values.astype(np.float64), reach, constant_values=np.nan)
    windows = padded[seen[:, None] + reach + offsets]

    # The median of a lopsided window lags behind a rotation, unless that is taken out first.
    is_lopsided = np.isnan(windows).any(axis=1)
    rates = np.zeros(len(seen))
    if is_lopsided.any():
        rates[is_lopsided] = _turning_rates(windows[:, 0], seen, seen[is_lopsided], reach, period)
    medians = _circular_medians(windows - rates[:, None] * offsets, period)
    nearest = np.nanargmin(_distances(windows, medians[:, None], period), axis=1)
    values[seen] = values[seen + offsets[nearest]]
    return values


def align_boxes(boxes: ArrayLike) -> np.ndarray:
    """One track's rotated boxes [N, 5], each rewritten in the form that continues the last ones.

    (w, h, angle) and (h, w, angle + pi/2) are one rectangle, and a detector may give either. The
    rectangles stay as they are, but the width is the same side throughout, and the angle does not
    wrap. Only earlier frames count. A row with NaN, or with no area, is left alone.
    """
    aligned = _checked("boxes", boxes, (5,))
    earlier: deque[tuple[float, float]] = deque(maxlen=_FRAMES_COMPARED)
    for frame in np.flatnonzero(_are_boxes(aligned)):
        width, height, angle = aligned[frame, 2:].tolist()
        aspect = math.log(width) - math.log(height)
        turns = _quarter_turns(angle, aspect, earlier) if earlier else 0
        angle += turns * _QUARTER_TURN
        aligned[frame, 2:] = (height, width, angle) if turns % 2 else (width, height, angle)
        earlier.append((angle, -aspect if turns % 2 else aspect))
    return aligned


@checks_keywords()
def smooth_boxes(boxes: ArrayLike, window: int = 5) -> np.ndarray:
    """`align_boxes`, and then `smooth_angles` on their angles. Centres and lengths stay."""
    aligned = align_boxes(boxes)
    seen = _are_boxes(aligned)
    aligned[seen, 4] = smooth_angles(np.where(seen, aligned[:, 4], np.nan), window)[seen]
    return aligned


def _checked(name: str, given: ArrayLike, row: tuple[int, ...]) -> np.ndarray:
    """A copy, as float32 if it was, and else as float64."""
    shape = f"[{', '.join(map(str, ('N', *row)))}]"
    try:
        array = np.asarray(given)
        if array.dtype.kind not in "iufO":
            raise TypeError
        array = array.astype(np.float32 if array.dtype == np.float32 else np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be real numbers of shape {shape}") from None
    if array.shape == (0,):
        return array.reshape(0, *row)
    if not array.ndim or array.shape[1:] != row:
        raise InputError(f"{name} must have shape {shape}, one track's, not {list(array.shape)}")
    if np.isinf(array).any():
        frame = np.argwhere(np.isinf(array))[0, 0]
        raise InputError(f"{name} is infinite at frame {frame}: mark a missed frame with NaN")
    return array


def _wrapped(turns: np.ndarray, period: float) -> np.ndarray:
    return turns - period * np.round(turns / period)


def _distances(a: np.ndarray, b: np.ndarray, period: float) -> np.ndarray:
    return np.abs(_wrapped(a - b, period))


def _circular_medians(windows: np.ndarray, period: float) -> np.ndarray:
    """The value of each row that is nearest to the rest in sum. Of several, that nearest the first.

    Unwrapping ahead of a plain median would not do: an outlier half a period away can put all
    that follows it on another turn.
    """
    sums = np.where(np.isnan(windows), np.inf, 0.0)
    for column, values in enumerate(windows.T):
        sums[:, column] += np.nansum(_distances(windows, values[:, None], period), axis=1)
    is_median = sums <= sums.min(axis=1, keepdims=True) + _TIE * period
    from_first = np.where(is_median, _distances(windows, windows[:, :1], period), np.inf)
    return windows[np.arange(len(windows)), from_first.argmin(axis=1)]


def _turning_rates(
    angles: np.ndarray, frames: np.ndarray, wanted: np.ndarray, reach: int, period: float
) -> np.ndarray:
    """The median turn a frame around each of the `wanted` frames, over two windows."""
    gaps = np.diff(frames)
    usable = gaps <= reach  # A longer gap may hide whole turns.
    steps = (_wrapped(np.diff(angles), period) / gaps)[usable]
    count = min(len(steps), 4 * reach + 2)
    if not count:
        return np.zeros(len(wanted))
    first = (np.searchsorted(frames[1:][usable], wanted) - count // 2).clip(0, len(steps) - count)
    # Votes for standing still make the count odd, and settle a short track with an outlier.
    votes = np.pad(sliding_window_view(steps, count)[first], ((0, 0), (0, 1 + count % 2)))
    return np.median(votes, axis=1)


def _are_boxes(rows: np.ndarray) -> np.ndarray:
    return ~np.isnan(rows).any(axis=1) & (rows[:, 2:4] > 0).all(axis=1)


def _quarter_turns(angle: float, aspect: float, earlier: deque[tuple[float, float]]) -> int:
    def change(turns: int) -> float:
        turned, shape = angle + turns * _QUARTER_TURN, -aspect if turns % 2 else aspect
        return sum(abs(turned - a) + _ASPECT_WEIGHT * abs(shape - s) for a, s in earlier)

    nearest = round((earlier[-1][0] - angle) / _QUARTER_TURN)
    return min((nearest + extra for extra in (0, -1, 1, -2, 2)), key=change)
