"""The magnitudes that a tensor takes, in fixed memory, and the INT8 range that suits them."""

from __future__ import annotations

import math

import numpy as np

LEVELS = 127
#: The first serves where there are no detections to choose by.
METHODS = ("percentile", "minmax", "entropy", "mse")
USUAL_PERCENTILE = 99.99
_BINS = 4096
_CHUNK = 1 << 16


class Histogram:
    """Its top is a power of two, so bins merge exactly and the order of the images is lost."""

    def __init__(self) -> None:
        self.peak = 0.0
        self.counts = np.zeros(_BINS, np.int64)
        self._exponent = 0

    @property
    def bin_width(self) -> float:
        return 2.0**self._exponent / _BINS

    def add(self, values: np.ndarray, peak: float) -> None:
        """`peak` is the largest magnitude among the values, and finite."""
        if peak == 0:
            self.counts[0] += values.size
            return
        exponent = max(math.frexp(peak)[1], -100)
        if self.peak == 0:
            self._exponent = exponent
        elif exponent > self._exponent:
            merged = self.counts.reshape(-1, min(1 << exponent - self._exponent, _BINS)).sum(1)
            self.counts, self._exponent = np.pad(merged, (0, _BINS - len(merged))), exponent
        self.peak, flat = max(self.peak, peak), values.reshape(-1)
        for first in range(0, flat.size, _CHUNK):
            bins = np.abs(flat[first : first + _CHUNK]) * np.float32(1 / self.bin_width)
            self.counts += np.bincount(bins.astype(np.int32), minlength=_BINS)

    def range_by(self, method: str, percent: float = USUAL_PERCENTILE) -> float:
        if method == "minmax" or self.peak == 0:
            return self.peak
        if method == "percentile":
            return self.percentile(percent)
        return self.entropy() if method == "entropy" else self.least_squares()

    def percentile(self, percent: float) -> float:
        covered = np.cumsum(self.counts)
        last = int(np.searchsorted(covered, covered[-1] * percent / 100))
        return min((last + 1) * self.bin_width, self.peak)

    def least_squares(self) -> float:
        """The range with the least squared error, from rounding and from clipping."""
        centres = (np.arange(_BINS) + 0.5) * self.bin_width
        counts = np.append(0, self.counts[1:])  # Zero is exact at any scale.
        n, first, second = (np.cumsum((counts * centres**k)[::-1])[::-1] for k in range(3))
        clipping = second - 2 * centres * first + centres**2 * n
        rounding = (n[0] - n) * (centres / LEVELS) ** 2 / 12
        return min(float(centres[np.argmin(clipping + rounding)]), self.peak)

    def entropy(self) -> float:
        """The range whose rounded distribution diverges least from the clipped one."""
        counts = self.counts.astype(np.float64)
        counts[0] = counts[1]  # A ReLU's zeros are exact, and would outweigh all else.
        used = int(np.flatnonzero(self.counts).max(initial=0)) + 1
        total, filled = (np.append(0, np.cumsum(row)) for row in (counts, counts > 0))
        own = np.append(0, np.cumsum(counts * np.log(np.maximum(counts, 1))))
        ends = np.flatnonzero(counts[:used])[:, None] + 1
        # A spike, as from padding or SiLU's minimum, favours the narrowest range at any cost.
        least = max(self.percentile(USUAL_PERCENTILE) / self.bin_width, LEVELS + 1)
        ends = ends[ends[:, 0] >= least]
        if not len(ends):
            return self.peak
        edges = (ends * np.arange(LEVELS + 2) + LEVELS) // (LEVELS + 1)
        mass, bins = np.diff(total[edges]), np.diff(filled[edges])
        log_height = np.log(np.maximum(mass, 1) / np.maximum(bins, 1))
        end = ends[:, 0]
        clipped, last = total[-1] - total[end], counts[end - 1]
        self_term = own[end - 1] + (last + clipped) * np.log(last + clipped)
        cross_term = (mass * log_height).sum(1) + clipped * log_height[:, -1]
        divergence = (self_term - cross_term) / total[-1] + np.log(total[end] / total[-1])
        return min(float(end[np.argmin(divergence)]) * self.bin_width, self.peak)
