"""The cases for an op: attributes from its declaration, and sizes from its real tilings.

A case is grown if its sizes leave an output empty, as H // k does, or fill too few tiles.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from boxforge._util.spelling import hint
from boxforge.errors import InputError
from boxforge.native.library import Tiling
from boxforge.op_checks.case import Case, smallest
from boxforge.ops.schema import MAX_RANK, Attribute, Op, Values

#: A case's launches, with the general kernel forced or not. There are none if it is refused.
Tilings = Callable[[Case, bool], Sequence[Tiling]]

_MOST_ELEMENTS, _MOST_THREADS, _MANY_BLOCKS = 1 << 17, 1 << 14, 12
_SIZES = (0, 2, 3, 4, 7, 16, 31, 32, 33, 257, 1027)
_MIXED_SIZES = (1, 2, 3, 4, 5, 8, 9, 12, 13, 16, 20, 35, 48, 67)
_MOST_RANKS = 5
_EXTREME_SPREADS = (100.0, 1e-3)

#: A large window needs many inputs for a few tiles of outputs.
_MOST_GROWN_ELEMENTS = 1 << 20
_SEVERAL_TILES, _FEWEST_SPANNING, _MOST_IN_FEW_TILES = 3, 4000, 1 << 15

#: A bound beyond these only says "any", and is not tried.
_WIDEST_FLOAT, _WIDEST_INT = 1e6, 2**31 - 2
_USUAL_SPAN, _RANDOM_SETTINGS, _ATTEMPTS = 8, 4, 500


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
                len(slot.dims) if slot.has_leading_axes else 0
                for slot in (*op.input_slots(values), *op.output_slots(values))
            )
            ranks = [
                least(rank) for rank in dict.fromkeys([*range(min(spare, _MOST_RANKS)), spare])
            ]
            usual = [case for case in [*ranks[1:], ranks[0]] if case.nearest_allowed()][:2]
            for base in usual[:1]:
                floors = least_filling(base)
                odd, even = (grown(_of_about(base, 60, step), floors) for step in (1, 16))
                drawn += [odd, even, grown(_mixed(base, rng), floors)]
                span = spanning(base, floors, lambda case: tilings(case, False), _MOST_THREADS)
                wide += filter(None, [span])
                probes = filter(None, (odd.nearest_allowed(), even.nearest_allowed(), span))
                paths: list[object] = [
                    (kernel_name(probe), len(tilings(probe, False))) for probe in probes
                ]
                paths += [item for item in values.items() if isinstance(item[1], str)]
                if new := {(float_types, path) for path in paths} - seen:
                    seen |= new
                    drawn += [*_at_boundaries(base, floors, tilings), *_extremes(odd, even)]
            if index == 0:
                drawn += [*ranks, *(_mixed(case, rng, 4) for case in ranks)]
                drawn += [case for base in usual for case in _shapes_of(base, rng)]
    cases = list(dict.fromkeys(filter(None, (case.nearest_allowed() for case in drawn + wide))))
    if all(case.is_empty for case in cases):
        raise InputError(
            f"{op.name} accepts no shape that was tried: give each Symbol the low and high that "
            "check_shapes asks for"
        )
    cases.sort(key=lambda case: (case.is_empty, case.is_extreme, case.elements))

    def threads(case: Case) -> int:
        return max((tiling.grid * tiling.block for tiling in tilings(case, False)), default=0)

    most_elements = max(_MOST_ELEMENTS, 3 * cases[0].elements)
    most_threads = max(_MOST_THREADS, 3 * threads(cases[0]))
    return [
        case
        for case in cases
        if case in wide or (case.elements <= most_elements and threads(case) <= most_threads)
    ]


def _float_types(op: Op, values: Values) -> list[tuple[str, ...]]:
    floats = sum(slot.dtype == "float" for slot in op.input_slots(values))
    types: list[tuple[str, ...]] = [("float32",), ("float16",)] if floats else [("float32",)]
    if floats > 1 and all(slot.dtype != "float" for slot in op.output_slots(values)):
        types += [("float32", "float16"), ("float16", "float32")]
    return types


def _of_about(base: Case, elements: int, step: int) -> Case:
    """Its sizes are odd and unlike, or else multiples of `step`."""
    side = round(elements ** (1 / max(len(base.sizes), 1)))
    if step == 1:
        return base.resized({name: (side | 1) + 2 * axis for axis, name in enumerate(base.sizes)})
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
    drawn = [case for case in cases if case.has_float_inputs and not case.op.make_inputs]
    return [replace(case, spread=spread) for case in drawn for spread in _EXTREME_SPREADS]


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
            return sum(launch.count for launch in launches(size)[index : index + 1])

        # A kernel with a block for each row loops over the row in steps of its block.
        found.add(tiling.block)
        for target in (tiling.block, *(tiling.per_block * tiles for tiles in (1, 2, _MANY_BLOCKS))):
            if count(sizes[0]) < count(sizes[-1]) >= target:
                ends = 64, 2048, len(sizes)
                end = next(end for end in ends if count(sizes[:end][-1]) >= target)
                found.add(sizes[bisect.bisect_left(sizes, target, hi=end, key=count)])
    return found


def _is_filled(case: Case) -> bool:
    return all(map(math.prod, case.output_shapes))


def least_filling(case: Case) -> dict[str, int]:
    """Each size that must grow for every output to have an element, and how large it must be."""
    least = case.resized(dict.fromkeys(case.sizes, 1)).nearest_allowed()
    if not least or _is_filled(least):
        return {}
    for power in range(1, _MOST_GROWN_ELEMENTS.bit_length()):
        large = case.resized(dict.fromkeys(case.sizes, 1 << power)).nearest_allowed()
        if large and _is_filled(large):
            sizes = smallest(large, _is_filled).sizes
            return {name: size for name, size in sizes.items() if size > least.sizes[name]}
    return {}


def grown(case: Case, floors: dict[str, int]) -> Case:
    """An odd size stays odd. `floors` are those of `least_filling`."""
    sizes = case.sizes
    return case.resized(
        {name: sizes[name] + 2 * low for name, low in floors.items() if sizes[name] < low}
    )


def spanning(
    base: Case, floors: dict[str, int], launches: Callable[[Case], Sequence[Tiling]], threads: int
) -> Case | None:
    """Odd sizes that fill several tiles, or as near to that as `threads` and memory allow."""
    sizes, fallback = {name: floors.get(name, 1) | 1 for name in base.sizes}, None
    for name in itertools.islice(itertools.cycle(base.sizes), 30 * len(sizes)):
        sizes[name] = (sizes[name] * 4 // 3 + 1) | 1
        if not (case := base.resized(sizes).nearest_allowed()):
            continue
        if case.elements > _MOST_GROWN_ELEMENTS:
            break
        tilings = launches(case)
        if any(tiling.grid * tiling.block > threads for tiling in tilings):
            break
        has_several = any(tiling.grid >= _SEVERAL_TILES for tiling in tilings)
        if has_several and case.elements >= _FEWEST_SPANNING:
            return case
        if not fallback or case.elements <= _MOST_IN_FEW_TILES:
            fallback = case
    return fallback


def fixed_values(ops: Sequence[Op], given: Values) -> dict[str, dict[str, Any]]:
    """For each op, those of `given` that it has. Text is read as the attribute's kind."""
    known = {attribute.name for op in ops for attribute in op.attributes}
    if unknown := sorted(set(given) - known):
        names = ", ".join(sorted(known)) or "none"
        raise InputError(
            f"no op here has the attribute {unknown[0]!r}. They have: {names}"
            + hint(unknown[0], known)
        )
    return {
        op.name: {
            attribute.name: attribute.check(_parsed(attribute, given[attribute.name]))
            for attribute in op.attributes
            if attribute.name in given
        }
        for op in ops
    }


def _parsed(attribute: Attribute, value: Any) -> Any:
    if isinstance(value, str) and attribute.kind != "choice":
        with contextlib.suppress(ValueError):
            numbers = list(map(int if "int" in attribute.kind else float, value.split(",")))
            return numbers if attribute.kind.endswith("s") or len(numbers) > 1 else numbers[0]
    return value


def draw_values(op: Op, fixed: Values, rng: np.random.Generator) -> list[dict[str, Any]]:
    """The defaults first, then each notable value of each attribute, then random ones."""
    free, refusals = [attribute for attribute in op.attributes if attribute.name not in fixed], []

    def completed(start: Values, chosen: Values) -> dict[str, Any] | None:
        """What `start` lacks is random. So is the rest of it, if the op refuses that."""
        for attempt in range(_ATTEMPTS):
            drawn = {attribute.name: _random_value(attribute, rng) for attribute in free}
            kept = start if attempt < _ATTEMPTS // 2 else {}
            try:
                return op.check_attributes({**drawn, **kept, **chosen, **fixed})
            except InputError as error:
                refusals.append(error)
        return None

    defaults = {attribute.name: attribute.default for attribute in free}
    usual = completed({name: value for name, value in defaults.items() if value is not None}, {})
    if usual is None:
        raise InputError(
            f"{op.name} accepts no attributes that were tried: {refusals[0]}. Use --set"
        )
    notable = (
        {attribute.name: value} for attribute in free for value in _notable_values(attribute)
    )
    found = [usual]
    found += filter(None, (completed(usual, chosen) for chosen in notable))
    found += filter(None, (completed({}, {}) for _ in range(_RANDOM_SETTINGS)))
    return list({tuple(values.items()): values for values in found}.values())


def _notable_values(attribute: Attribute) -> list[Any]:
    if attribute.kind == "choice":
        return list(attribute.choices)
    kind, widest = (int, _WIDEST_INT) if "int" in attribute.kind else (float, _WIDEST_FLOAT)
    numbers = [
        kind(number)
        for number in dict.fromkeys([attribute.low, attribute.high, 0, 1, -1])
        if attribute.low <= number <= attribute.high and abs(number) <= widest
    ]
    if not attribute.kind.endswith("s"):
        return numbers
    lengths = 1, min(attribute.max_length, _USUAL_SPAN)
    return [(number,) * lengths[index % 2] for index, number in enumerate(numbers)]


def _random_value(attribute: Attribute, rng: np.random.Generator) -> Any:
    if attribute.kind == "choice":
        return attribute.choices[rng.integers(len(attribute.choices))]
    low, high, is_whole = attribute.low, attribute.high, "int" in attribute.kind
    if high - low > 32 * _USUAL_SPAN:
        middle = np.clip(np.mean(attribute.default or 0), low, high)
        span = max(_USUAL_SPAN, abs(middle) / 2)
        low, high = max(low, middle - span), min(high, middle + span)
    count = rng.integers(min(attribute.max_length, _USUAL_SPAN)) + 1
    if is_whole:
        numbers = rng.integers(np.ceil(low), np.floor(high) + 1, count).tolist()
    else:
        drawn = rng.uniform(low, high, count)
        numbers = [min(max(float(f"{number:.3g}"), low), high) for number in drawn]
    return numbers if attribute.kind.endswith("s") else numbers[0]
