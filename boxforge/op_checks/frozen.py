"""Finds out whether something that fails is right for just one value of a dynamic size."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from boxforge.errors import InputError
from boxforge.op_checks.case import AXIS, Case
from boxforge.op_checks.growing import grown, least_filling

_MOST_TRIALS, _MOST_ELEMENTS, _LONGEST_SIDE = 150, 1 << 22, 2048
_MOST_DIVISORS = 3


class Frozen(NamedTuple):
    name: str
    size: int
    #: The case that is right, and the same with twice that size.
    right: Case
    doubled: Case
    #: Otherwise it is right for some smaller size too.
    is_only: bool
    #: Any smaller size gives no output.
    is_least: bool
    #: The attributes with which it shows, if they are not the failing case's.
    changed: tuple[tuple[str, object], ...]

    def __str__(self) -> str:
        name = self.name
        if name.startswith(AXIS):
            name += f" of {next(one.name for one in self.right.slots if one.has_leading_axes)}"
        setting = "".join(f" (with {key}={value})" for key, value in self.changed)
        size = f"{'at most ' * (not self.is_only)}{self.size}"
        return f"is right only where {name} is {size}{setting}"


def numbers_in(files: Iterable[Path]) -> list[int]:
    """A frozen size is nearly always spelled out in the source, perhaps as a product."""
    text = "\n".join(one.read_text(errors="replace") for one in files)
    products = re.findall(r"(?<![\w.])\d+(?:\s*\*\s*\d+)+(?![\w.])", text)
    numbers = {int(one) for one in re.findall(r"(?<![\w.])(\d{1,7})[uUlL]*(?![\w.])", text)}
    for product in products:
        factors = map(int, product.split("*"))
        numbers.update(itertools.accumulate(factors, lambda left, right: left * right))
    return sorted(numbers - {0})


def find_frozen(
    case: Case, numbers: Iterable[int], is_right: Callable[[Case], bool]
) -> Iterator[Frozen]:
    """Sizes at which it is right, while one more, twice and three times as much are not."""
    sizes = [*(one for one in dict.fromkeys(numbers) if one > 1), 1]
    verdicts: dict[Case, bool] = {}

    def verdict(base: Case, name: str, size: int) -> bool | None:
        if (trial := base.resized({name: size})).sizes[name] != size:
            return None
        if trial not in verdicts:
            if not trial.is_allowed or trial.is_empty or trial.elements > _MOST_ELEMENTS:
                return None
            verdicts[trial] = is_right(trial)
        return verdicts[trial]

    for base, name, tried in _sweeps(case, sizes):
        if sum(one.attributes == case.attributes for one in verdicts) > _MOST_TRIALS:
            return
        for size in tried:
            if verdict(base, name, size) and verdict(base, name, 2 * size) is False:
                if verdict(base, name, size + 1) or verdict(base, name, 3 * size):
                    continue
                smaller = {size - 1, size // 2} - {0}
                is_only = not any(verdict(base, name, one) for one in smaller)
                right, doubled = (base.resized({name: size * n}) for n in (1, 2))
                below = base.resized({name: size - 1})
                is_least = size == 1 or (below.is_allowed and below.is_empty)
                changed = tuple(one for one in base.attributes if one not in case.attributes)
                # The case itself was shrunk until any less is right.
                if not (is_least and (base is case or changed)):
                    yield Frozen(name, size, right, doubled, is_only, is_least, changed)


def _sweeps(case: Case, sizes: list[int]) -> Iterator[tuple[Case, str, list[int]]]:
    """A size to vary, with values for the others. A second one may be frozen too."""
    yield from ((case, name, sizes) for name in case.sizes if not case.is_empty)
    for kin in itertools.islice(_with_other_divisors(case), _MOST_DIVISORS):
        floors = least_filling(kin)
        start = grown(kin.resized(dict.fromkeys(case.sizes, 3)), floors)
        yield from ((start, name, sizes) for name in floors or case.sizes)
    if not case.sizes:
        case = Case.least(case.op, case.values, case.float_types, 1, case.seed)
    floors = least_filling(case)
    for others in (3, 1):
        start = grown(case.resized(dict.fromkeys(case.sizes, others)), floors)
        yield from ((start.nearest_allowed() or start, name, sizes) for name in case.sizes)
    sides = [one for one in sizes if 4 < one <= _LONGEST_SIDE]
    start = grown(case.resized(dict.fromkeys(case.sizes, 2)), floors)
    for size, (other, name) in itertools.product(sides, itertools.combinations(case.sizes, 2)):
        yield start.resized({other: size}), name, sides


def _with_other_divisors(case: Case) -> Iterator[Case]:
    """With windows of 2, a height frozen to 64 is right for every even one. With 3 it shows."""
    numbers = {name: value for name, value in case.attributes if isinstance(value, int)}
    probe = case.resized(dict.fromkeys(case.sizes, 840))
    for change, (name, value) in itertools.product((1, -1, 3), numbers.items()):
        with contextlib.suppress(InputError):
            values = case.op.check_attributes(case.values | {name: value + change})
            other = replace(probe, attributes=tuple(values.items()))
            if other.shapes == probe.shapes and other.output_shapes != probe.output_shapes:
                yield other
