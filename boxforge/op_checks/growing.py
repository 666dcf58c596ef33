"""Grows a case whose sizes leave an output empty, as H // k does, or fill too few tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from boxforge.native.library import Tiling
from boxforge.op_checks.case import Case, smallest

#: A large window needs many inputs for a few tiles of outputs.
MOST_GROWN_ELEMENTS = 1 << 20
_SEVERAL_TILES, _FEWEST_SPANNING, _MOST_IN_FEW_TILES = 3, 4000, 1 << 15


def _is_filled(case: Case) -> bool:
    return all(map(math.prod, case.output_shapes))


def least_filling(case: Case) -> dict[str, int]:
    """Each size that must grow for every output to have an element, and how large it must be."""
    least = case.resized(dict.fromkeys(case.sizes, 1)).nearest_allowed()
    if not least or _is_filled(least):
        return {}
    for power in range(1, MOST_GROWN_ELEMENTS.bit_length()):
        large = case.resized(dict.fromkeys(case.sizes, 1 << power)).nearest_allowed()
        if large and _is_filled(large):
            sizes = smallest(large, _is_filled).sizes
            return {name: size for name, size in sizes.items() if size > least.sizes[name]}
    return {}


def grown(case: Case, floors: dict[str, int]) -> Case:
    """An odd size stays odd. `floors` are those of `least_filling`."""
    sizes = case.sizes
    return case.resized({n: sizes[n] + 2 * low for n, low in floors.items() if sizes[n] < low})


def spanning(
    base: Case, floors: dict[str, int], launches: Callable[[Case], Sequence[Tiling]], threads: int
) -> Case | None:
    """Odd sizes that fill several tiles, or as near to that as `threads` and memory allow."""
    sizes, fallback = {name: floors.get(name, 1) | 1 for name in base.sizes}, None
    for name in itertools.islice(itertools.cycle(base.sizes), 30 * len(sizes)):
        sizes[name] = (sizes[name] * 4 // 3 + 1) | 1
        if not (case := base.resized(sizes).nearest_allowed()):
            continue
        if case.elements > MOST_GROWN_ELEMENTS:
            break
        tilings = launches(case)
        if any(one.grid * one.block > threads for one in tilings):
            break
        has_several = any(one.grid >= _SEVERAL_TILES for one in tilings)
        if has_several and case.elements >= _FEWEST_SPANNING:
            return case
        if not fallback or case.elements <= _MOST_IN_FEW_TILES:
            fallback = case
    return fallback
