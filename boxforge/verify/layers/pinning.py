"""Searches for the fewest steps whose rounding accounts for an error, by trying them in FP32."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from boxforge.verify.layers.measure import error_of
from boxforge.verify.layers.steps import Arrays, Step, Steps

#: How many steps are tried, and how many of them may be needed, before drift counts as gradual.
_WINDOW, _MOST_PINS = 16, 10
#: A cause accounts for all but one part in this many.
SHARE_LEFT = 3


class Window:
    """A step and its nearest ancestors, the nearest first."""

    def __init__(self, steps: Steps, last: Step) -> None:
        self._steps, self.names = steps, [last.name]
        for name in self.names:
            reads = (one for one in steps.by_name[name].reads if one in steps.by_name)
            self.names += [one for one in reads if one not in self.names]
            del self.names[_WINDOW:]
        reads = (one for name in self.names for one in steps.by_name[name].reads)
        self.edge = [name for name in dict.fromkeys(reads) if name not in self.names]
        self._given: Arrays = {}

    def load(self, at_hand: Arrays, mended: Collection[str]) -> None:
        """Computes anew those of its inputs that have been freed."""
        routes = self._steps.routes(self.edge, at_hand, mended)
        self._given = self._steps.run(routes, self.edge, at_hand)

    def values(
        self, wanted: Collection[str], mended: Collection[str], planted: Arrays | None = None
    ) -> Arrays:
        given = {**self._given, **(planted or {})}
        return self._steps.run(self._steps.routes(wanted, given, mended), wanted, given)

    def pins(
        self, expected: np.ndarray, error: float, limit: float, mended: Collection[str]
    ) -> list[str]:
        """Empty if no few steps account for `error`."""
        last = self.names[0]

        def error_with(pins: Collection[str]) -> float:
            return error_of(self.values([last], {*mended, *pins})[last], expected)

        possible = [n for n in self.names if n not in mended and self._steps.by_name[n].rounds]
        best = error_with(possible) if possible else error
        if not math.isfinite(best) or best * SHARE_LEFT > error:
            return []
        goal = max(1.5 * best, min(limit / 2, error / SHARE_LEFT))
        counts = range(1, len(possible))
        pins = possible[: next((n for n in counts if error_with(possible[:n]) <= goal), None)]
        for name in pins[-2::-1]:
            if error_with(fewer := [one for one in pins if one != name]) <= goal:
                pins = fewer
        return pins if len(pins) <= _MOST_PINS else []
