"""A plot's axes, which place each value at a percentage of their length."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from boxforge.report.text import figure

_MOST_TICKS = 6
#: The part of a logarithmic axis that lies between its 0 and its first power of ten.
_ROOM_FOR_ZERO = 0.12
_LEAST, _GREATEST = 1e-12, 1e12


@dataclass(frozen=True)
class PlotAxis:
    label: str
    low: float
    high: float
    ticks: tuple[float, ...]
    is_log: bool = False
    unit: str = ""

    @classmethod
    def linear(cls, label: str, values: ArrayLike, unit: str = "") -> PlotAxis:
        """From 0 to the values, rounded outward."""
        known = np.append(_plausible(values), 0)
        low, high = float(known.min()), float(known.max())
        rough = (high - low) / (_MOST_TICKS - 1) or 1
        power = 10 ** math.floor(math.log10(rough))
        step = next(
            factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * (1 - 1e-9)
        )
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        ticks = tuple(index * step for index in range(first, last + 1))
        return cls(label, ticks[0], ticks[-1], ticks, unit=unit)

    @classmethod
    def logarithmic(cls, label: str, values: ArrayLike) -> PlotAxis:
        """With a place of its own for 0, which is where sides that agree exactly lie."""
        known = _plausible(values)
        powers = np.log10(known[known > 0].clip(_LEAST) if (known > 0).any() else [1])
        last = math.floor(powers.max() + 0.3) + 1
        first = min(math.floor(powers.min()), last - 2)
        step = math.ceil((last - first) / (_MOST_TICKS - 1))
        ticks = tuple(10.0**power for power in range(first, last + 1, step))
        return cls(label, 10.0**first, 10.0**last, (0, *ticks), is_log=True)

    def place(self, values: ArrayLike) -> np.ndarray:
        """A value beyond an end is put at that end, and NaN at the high one."""
        given = np.nan_to_num(np.asarray(values, np.float64), nan=self.high)
        inside = given.clip(self.low, self.high)
        if not self.is_log:
            return 100 * (inside - self.low) / (self.high - self.low)
        share = np.log(inside / self.low) / math.log(self.high / self.low)
        return np.where(given > 0, 100 * (_ROOM_FOR_ZERO + (1 - _ROOM_FOR_ZERO) * share), 0)

    @property
    def marks(self) -> list[tuple[float, str]]:
        places = self.place(self.ticks).round(1).tolist()
        return [(at, self._written(tick)) for at, tick in zip(places, self.ticks, strict=True)]

    def _written(self, tick: float) -> str:
        if self.is_log and tick and not 1e-3 <= tick <= 1e3:
            return f"1e{round(math.log10(tick))}"
        return figure(tick) + self.unit


def _plausible(values: ArrayLike) -> np.ndarray:
    """Without the absurd ones, which would leave no room for the others."""
    array = np.asarray(values, np.float64).ravel()
    return array[np.abs(array) <= _GREATEST]
