"""One call of an op: its attributes, types and sizes, and the inputs that follow from those."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from boxforge.errors import InputError
from boxforge.op_checks.results import Cause, Fault
from boxforge.ops.schema import Op, Sizes, Slot
from boxforge.ops.user_code import line_in

#: With a number, it names each of the axes that `...` stands for.
AXIS = "axis "
_FEWEST_FOR_EDGES, _USUAL_SPREAD = 6, 3.0


@dataclass(frozen=True)
class Case:
    op: Op = field(compare=False)
    attributes: tuple[tuple[str, Any], ...]
    #: The inputs that are "float" take these in turn.
    float_types: tuple[str, ...]
    named_sizes: tuple[tuple[str, int], ...]
    seed: int
    #: The standard deviation of random floats.
    spread: float = _USUAL_SPREAD

    @classmethod
    def least(
        cls, op: Op, values: Mapping[str, Any], float_types: tuple[str, ...], rank: int, seed: int
    ) -> Case:
        """With `rank` leading axes, if it may have them, and every size as near 1 as it may be."""
        slots = op.input_slots(values)
        has_leading = any(slot.has_leading_axes for slot in slots)
        names = [
            *(f"{AXIS}{axis}" for axis in range(rank if has_leading else 0)),
            *op.size_ranges(values),
        ]
        case = cls(op, tuple(values.items()), float_types, tuple((name, 1) for name in names), seed)
        return case.resized({})

    @property
    def values(self) -> dict[str, Any]:
        return dict(self.attributes)

    @property
    def exact_values(self) -> dict[str, Any]:
        return self.op.as_float32(self.values)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.named_sizes)

    @functools.cached_property
    def slots(self) -> list[Slot]:
        return self.op.input_slots(self.values)

    @functools.cached_property
    def dtypes(self) -> list[str]:
        floats = itertools.cycle(self.float_types)
        return [next(floats) if slot.dtype == "float" else slot.dtype for slot in self.slots]

    @property
    def has_float_inputs(self) -> bool:
        return any(dtype.startswith("float") for dtype in self.dtypes)

    @functools.cached_property
    def shapes(self) -> list[Any]:
        return self._shapes_for(self.sizes)

    @property
    def symbolic_shapes(self) -> list[Any]:
        ranges = self.op.size_ranges(self.values)
        fixed = {name: low for name, (low, high) in ranges.items() if low == high}
        return self._shapes_for({name: fixed.get(name, name) for name in self.sizes})

    def _shapes_for(self, given: Mapping[str, int | str]) -> list[Any]:
        sizes = Sizes()
        sizes.bound = dict(given)
        sizes.leading = [size for name, size in given.items() if name.startswith(AXIS)]
        return [tuple(sizes.shape_of(slot)) for slot in self.slots]

    @functools.cached_property
    def output_shapes(self) -> list[Any]:
        with self.blaming("check_shapes", InputError):
            return list(map(tuple, self.op.output_shapes(self.values, self.shapes)))

    @property
    def elements(self) -> int:
        return sum(map(math.prod, [*self.shapes, *self.output_shapes]))

    @property
    def is_empty(self) -> bool:
        return 0 in self.sizes.values() or not any(map(math.prod, self.output_shapes))

    @property
    def is_extreme(self) -> bool:
        return self.spread != _USUAL_SPREAD

    @property
    def is_ordinary(self) -> bool:
        return not (self.is_empty or self.is_extreme)

    @property
    def with_usual_inputs(self) -> Case:
        return replace(self, spread=_USUAL_SPREAD)

    @property
    def is_allowed(self) -> bool:
        try:
            return bool(self.output_shapes)
        except InputError:
            return False

    def resized(self, sizes: Mapping[str, int]) -> Case:
        """Each size is kept within its declared range."""
        ranges, named = self.op.size_ranges(self.values), []
        for name, size in self.named_sizes:
            low, high = ranges.get(name, (0, 2**31 - 1))
            named.append((name, min(max(int(sizes.get(name, size)), low), high)))
        return replace(self, named_sizes=tuple(named))

    def nearest_allowed(self) -> Case | None:
        return next((case for case in self._neighbours() if case.is_allowed), None)

    def _neighbours(self) -> Iterator[Case]:
        yield self
        sizes = self.sizes
        for more in range(1, 33):
            yield from (self.resized({name: size + more}) for name, size in sizes.items())
        own = [value for _, value in self.attributes if isinstance(value, int) and value > 1]
        for step in (*own, 2, 3, 4, 8, 16, 32, 48, 64, 96, 128, 256):
            rounded = {name: -(-max(size, 1) // step) * step for name, size in sizes.items()}
            yield from (self.resized({name: size}) for name, size in rounded.items())
            yield self.resized(rounded)
        yield self.resized(dict.fromkeys(sizes, max(sizes.values(), default=1)))

    def inputs(self, draw: int = 0) -> list[np.ndarray]:
        rng = np.random.default_rng([self.seed, draw, *self.sizes.values()])
        specs = list(zip(self.shapes, self.dtypes, strict=True))
        if not self.op.make_inputs:
            return [self._random(shape, np.dtype(dtype), rng) for shape, dtype in specs]
        with self.blaming("make_inputs"):
            made = self.op.make_inputs(self.values, self.shapes, rng)
            if (shapes := [np.shape(array) for array in made]) != self.shapes:
                raise ValueError(f"it must give a list of the shapes {self.shapes}, not {shapes}")
            return [
                np.array(array, dtype, order="C")
                for array, dtype in zip(made, self.dtypes, strict=True)
            ]

    def _random(self, shape: Any, dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
        count = math.prod(shape)
        numeric = (value for value in self.values.values() if not isinstance(value, str))
        own = [number for value in numeric for number in np.ravel(value)]
        if dtype.kind == "f":
            array: np.ndarray = rng.normal(0, self.spread, count)
            edges = [0.0, *(value for value in own if abs(value) <= 1000), -0.0, 1.0, -1.0]
            edges = [0.0] if self.is_extreme else edges
        else:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            array = rng.integers(max(low, -1000), min(high, 1000) + 1, count)
            # In every case, 32-bit extremes would drown the other values.
            edges = [low, high] if dtype.itemsize == 1 or rng.random() < 0.5 else []
            edges += [0, 1, -1, *(int(value) for value in own if low <= value <= high)]
        if count >= _FEWEST_FOR_EDGES:
            places = rng.permutation(count)[: min(count // 2, len(edges) + count // 8)]
            array[places] = np.resize(edges, len(places))
        return array.astype(dtype).reshape(shape)

    @contextlib.contextmanager
    def blaming(self, function: str, *passed_on: type[Exception]) -> Iterator[None]:
        """An exception in the user's `function` becomes a fault that has its line."""
        try:
            yield
        except Exception as error:
            if isinstance(error, (Fault, *passed_on)):
                raise
            line = line_in(self.op.declared_in, error)
            where = f" at {self.op.declared_in}, line {line}" if line else ""
            detail = f"{function} raises {type(error).__name__}{where}: {error}"
            raise Fault(Cause.PYTHON, detail, self) from None

    def __str__(self) -> str:
        tensors = zip(self.slots, self.dtypes, self.shapes, strict=True)
        parts = [f"{slot.name} {dtype} {list(shape)}" for slot, dtype, shape in tensors]
        parts += [f"{name}={value}" for name, value in self.attributes]
        if self.is_extreme:
            parts.append(f"floats of about {self.spread:g}")
        return ", ".join(parts)


def smallest(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Shrinks one size after another for as long as it `fails`."""
    for name in case.sizes:
        passing, tries = 0, iter([1, 2, 3, 4])
        while (failing := case.sizes[name]) - passing > 1:
            size = next(tries, (passing + failing) // 2)
            smaller = case.resized({name: size})
            if smaller.sizes[name] == size and smaller.is_allowed and fails(smaller):
                case = smaller
            else:
                passing = size
    return case
