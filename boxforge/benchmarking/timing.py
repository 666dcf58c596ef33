"""Times several callables in turns, so that heat and other load fall on all of them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

_ROUND_SECONDS, _MOST_IN_A_ROUND = 0.1, 50


def interleaved(
    calls: Sequence[Callable[[int], object]],
    iterations: int | None,
    seconds: float | None,
    progress: Callable[[int, int], None] | None = None,
) -> list[list[float]]:
    """The seconds of each call, until either limit. Every callable gets the same indices."""
    times, order = [list[float]() for _ in calls], list(range(len(calls)))
    began, done, size = time.perf_counter(), 0, 1
    while True:
        indices = range(done, min(done + size, iterations or done + size))
        for side in order:
            for index in indices:
                start = time.perf_counter()
                calls[side](index)
                times[side].append(time.perf_counter() - start)
        order.reverse()
        done, spent = indices.stop, time.perf_counter() - began
        share = max(done / iterations if iterations else 0, spent / seconds if seconds else 0)
        if progress:
            progress(int(100 * min(share, 1)), 100)
        if share >= 1:
            return times
        size = min(max(int(_ROUND_SECONDS * done / spent), 1), _MOST_IN_A_ROUND)
