"""The cases for an op, drawn from its declaration and its real tilings."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from boxforge.errors import InputError
from boxforge.native.library import Tiling
from boxforge.op_checks.case import Case
from boxforge.op_checks.growing import grown, least_filling, spanning
from boxforge.ops.schema import MAX_RANK, Op, Values

#: A case's launches, with the general kernel forced or not. There are none if it is refused.
Tilings = Callable[[Case, bool], Sequence[Tiling]]

_MOST_ELEMENTS, _MOST_THREADS, _MANY_BLOCKS = 1 << 17, 1 << 14, 12
_SIZES = (0, 2, 3, 4, 7, 16, 31, 32, 33, 257, 1027)
_MIXED_SIZES = (1, 2, 3, 4, 5, 8, 9, 12, 13, 16, 20, 35, 48, 67)
_MOST_RANKS = 5
_EXTREME_SPREADS = (100.0, 1e-3)


def draw_cases(
    op: Op,
    settings: Sequence[Values],
    seed: int,
    tilings: Tilings,
    kernel_name: Callable[[Case], str] = lambda case: "",
) -> list[Case]:
    """The smallest first. Extreme and empty ones come last: they say the least about a fault."""
    rng, drawn = np.random.default_rng(seed), list[Case]()
    wide, seen = list[Case](), set[object]()
    for index, values in enumerate(settings):
        for float_types in _float_types(op, values):
            least = functools.partial(Case.least, op, values, float_types, seed=seed)
            spare = MAX_RANK - max(
                len(one.dims) * one.has_leading_axes
                for one in (*op.input_slots(values), *op.output_slots(values))
            )
            ranks = [
                least(rank) for rank in dict.fromkeys([*range(min(spare, _MOST_RANKS)), spare])
            ]
            usual = [one for one in [*ranks[1:], ranks[0]] if one.nearest_allowed()][:2]
            for base in usual[:1]:
                floors = least_filling(base)
                odd, even = (grown(_of_about(base, 60, step), floors) for step in (1, 16))
                drawn += [odd, even, grown(_mixed(base, rng), floors)]
                span = spanning(base, floors, lambda one: tilings(one, False), _MOST_THREADS)
                wide += filter(None, [span])
                probes = filter(None, (odd.nearest_allowed(), even.nearest_allowed(), span))
                paths: list[object] = [(kernel_name(n), len(tilings(n, False))) for n in probes]
                paths += [one for one in values.items() if isinstance(one[1], str)]
                if new := {(float_types, one) for one in paths} - seen:
                    seen |= new
                    drawn += [*_at_boundaries(base, floors, tilings), *_extremes(odd, even)]
            if index == 0:
                drawn += [*ranks, *(_mixed(one, rng, 4) for one in ranks)]
                drawn += [one for base in usual for one in _shapes_of(base, rng)]
    cases = list(dict.fromkeys(filter(None, (one.nearest_allowed() for one in drawn + wide))))
    if all(one.is_empty for one in cases):
        raise InputError(
            f"{op.name} accepts no shape that was tried: give each Symbol the low and high that "
            "check_shapes asks for"
        )
    cases.sort(key=lambda one: (one.is_empty, one.is_extreme, one.elements))

    def threads(case: Case) -> int:
        return max((one.grid * one.block for one in tilings(case, False)), default=0)

    most_elements = max(_MOST_ELEMENTS, 3 * cases[0].elements)
    most_threads = max(_MOST_THREADS, 3 * threads(cases[0]))
    return [
        one
        for one in cases
        if one in wide or (one.elements <= most_elements and threads(one) <= most_threads)
    ]


def _float_types(op: Op, values: Values) -> list[tuple[str, ...]]:
    floats = sum(one.dtype == "float" for one in op.input_slots(values))
    may_mix = floats > 1 and all(one.dtype != "float" for one in op.output_slots(values))
    mixed = [("float32", "float16"), ("float16", "float32")]
    return [("float32",), *[("float16",)] * (floats > 0), *mixed * may_mix]


def _of_about(base: Case, elements: int, step: int) -> Case:
    """Its sizes are odd and unlike, or else multiples of `step`."""
    side = round(elements ** (1 / max(len(base.sizes), 1)))
    if step == 1:
        return base.resized({name: (side | 1) + 2 * n for n, name in enumerate(base.sizes)})
    step = step if len(base.sizes) <= 3 else 4
    return base.resized(dict.fromkeys(base.sizes, -(-side // step) * step))


def _mixed(base: Case, rng: np.random.Generator, choices: int = len(_MIXED_SIZES)) -> Case:
    choices = choices if len(base.sizes) <= 3 else min(choices, 6)
    return base.resized({name: rng.choice(_MIXED_SIZES[:choices]) for name in base.sizes})


def _shapes_of(base: Case, rng: np.random.Generator) -> Iterator[Case]:
    small = base.resized(dict.fromkeys(base.sizes, 2))
    for name in base.sizes:
        yield from (small.resized({name: size}) for size in _SIZES)
    yield base.resized(dict.fromkeys(base.sizes, 0))
    yield from (_mixed(base, rng) for _ in range(4))
    yield from (_of_about(base, 15_000, step) for step in (1, 16))


def _extremes(*cases: Case) -> list[Case]:
    """`make_inputs` says what an op may be given, so its inputs are left as they are."""
    drawn = [one for one in cases if one.has_float_inputs and not one.op.make_inputs]
    return [replace(one, spread=spread) for one in drawn for spread in _EXTREME_SPREADS]


def _at_boundaries(base: Case, floors: dict[str, int], tilings: Tilings) -> Iterator[Case]:
    """Each size in turn makes each launch just miss, fill and pass a block, a tile and two."""
    # A fast kernel is most often for multiples of 4 or 16.
    for general_only, step, others in ((True, 1, 1), (False, 16, 4)):
        start = base.resized({name: others * floors.get(name, 1) for name in base.sizes})
        for name in base.sizes:

            @functools.cache
            def launches(
                size: int, name: str = name, start: Case = start, general_only: bool = general_only
            ) -> Sequence[Tiling]:
                case = start.resized({name: size}).nearest_allowed()
                return tilings(case, general_only) if case else []

            for size in _boundaries(launches, step):
                nearby = (-1, 0, 1) if step == 1 else (-4, 0, 4)
                yield from (start.resized({name: size + change}) for change in nearby)


def _boundaries(launches: Callable[[int], Sequence[Tiling]], step: int) -> set[int]:
    sizes, found = range(step, _MOST_ELEMENTS // 2, step), set()
    for index, tiling in enumerate(launches(4096)):

        def count(size: int, index: int = index) -> int:
            return sum(one.count for one in launches(size)[index : index + 1])

        # A kernel with a block for each row loops over the row in steps of its block.
        found.add(tiling.block)
        for target in (tiling.block, *(tiling.per_block * n for n in (1, 2, _MANY_BLOCKS))):
            if count(sizes[0]) < count(sizes[-1]) >= target:
                end = next(n for n in (64, 2048, len(sizes)) if count(sizes[:n][-1]) >= target)
                found.add(sizes[bisect.bisect_left(sizes, target, hi=end, key=count)])
    return found
