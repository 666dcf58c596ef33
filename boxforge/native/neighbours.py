"""The pairs of points that lie near each other, for points of any reach and at any distance."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

#: Reaches within this ratio share a grid.
_LEVEL_RATIO = 8.0
_PAIRS_AT_ONCE = 1 << 17
_ROW_HASH = 2_654_435_761


class Neighbours:
    """Every pair of a source and a target within the sum of their reaches, and some others.

    `points` are x, y and a positive reach [N, 3], which `sources` and `targets` index.
    The length is known before any pair is listed.
    """

    def __init__(self, points: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
        self._runs: list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]] = []
        source_levels, target_levels = (
            np.floor(np.log(points[side, 2]) / np.log(_LEVEL_RATIO)) for side in (sources, targets)
        )
        # A pair is found on the level of its larger member.
        for level in np.union1d(source_levels, target_levels):
            self._search(points, sources[source_levels == level], targets[target_levels <= level])
            self._search(points, sources[source_levels < level], targets[target_levels == level])

    def __len__(self) -> int:
        return sum(int(counts.sum()) for *_, counts in self._runs)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of sources, with their targets."""
        for sources, targets, starts, counts in self._runs:
            ends = np.cumsum(counts)
            cuts = np.searchsorted(ends, np.arange(_PAIRS_AT_ONCE, ends[-1], _PAIRS_AT_ONCE))
            for part in np.split(np.arange(len(sources)), np.unique(cuts)):
                runs = np.repeat(part, counts[part])
                within = np.arange(len(runs)) - np.searchsorted(runs, runs)
                yield sources[runs], targets[starts[runs] + within]

    def _search(self, points: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
        """Sorts both into horizontal strips, in which a source's neighbours are three runs."""
        if not len(sources) or not len(targets):
            return
        height = points[sources, 2].max() + points[targets, 2].max()
        if 16 * len(sources) < len(targets):
            targets = _around(points, sources, targets, height)
        elif 16 * len(targets) < len(sources):
            sources = _around(points, targets, sources, height)
        if not len(sources) or not len(targets):
            return

        def in_strips(side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            # Complex numbers sort by their real part first.
            keys = np.floor(points[side, 1] / height) + 1j * points[side, 0]
            order = np.argsort(keys)
            return side[order], keys[order]

        (sources, ours), (targets, theirs) = in_strips(sources), in_strips(targets)
        reach = 1j * (points[sources, 2] + points[targets, 2].max())
        for strip in (-1, 0, 1):
            starts = np.searchsorted(theirs, ours + strip - reach, "left")
            ends = np.searchsorted(theirs, ours + strip + reach, "right")
            self._runs.append((sources, targets, starts, ends - starts))


@np.errstate(invalid="ignore", over="ignore")
def _around(points: np.ndarray, few: np.ndarray, many: np.ndarray, cell: float) -> np.ndarray:
    """Those of `many` in a cell beside one of `few`, and some others. It saves sorting the rest."""

    def cells(side: np.ndarray) -> np.ndarray:
        x, y = (np.floor(points[side, axis] / cell).astype(np.int64) for axis in (0, 1))
        return x + y * _ROW_HASH

    is_near = np.zeros(16 * len(many) + 1, bool)
    steps = np.add.outer([-1, 0, 1], [-_ROW_HASH, 0, _ROW_HASH]).reshape(9, 1)
    is_near[(cells(few) + steps) % len(is_near)] = True
    return many[is_near[cells(many) % len(is_near)]]
