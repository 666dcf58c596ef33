"""The sizes in a declaration: numbers, symbols, attributes, and arithmetic on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from boxforge.errors import InputError

LARGEST_SIZE = 2**31 - 1
#: By the names that TensorRT gives them.
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "SUM": operator.add,
    "SUB": operator.sub,
    "PROD": operator.mul,
    "FLOOR_DIV": operator.floordiv,
    "CEIL_DIV": lambda a, b: -(-a // b),
    "MIN": min,
    "MAX": max,
}
_SIGNS = {"SUM": "+", "SUB": "-", "PROD": "*", "FLOOR_DIV": "//"}
_NEUTRAL = {"SUM": 0, "SUB": 0, "PROD": 1, "FLOOR_DIV": 1, "CEIL_DIV": 1}

_Size = TypeVar("_Size")


def _operator(operation: str, reflected: bool = False) -> Callable[[Any, Any], Expression]:
    def apply(size: Any, other: Any) -> Expression:
        return Expression(operation, *((other, size) if reflected else (size, other)))

    return apply


class _Arithmetic:
    __add__, __radd__ = _operator("SUM"), _operator("SUM", reflected=True)
    __sub__, __rsub__ = _operator("SUB"), _operator("SUB", reflected=True)
    __mul__, __rmul__ = _operator("PROD"), _operator("PROD", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("FLOOR_DIV"), _operator("FLOOR_DIV", reflected=True)
    ceil_div, at_most, at_least = _operator("CEIL_DIV"), _operator("MIN"), _operator("MAX")


@dataclass(frozen=True)
class Symbol(_Arithmetic):
    """A size shared by every tensor that names it; `per_entry` gives each repeat its own."""

    name: str
    per_entry: bool = False
    low: int = 0
    high: int = LARGEST_SIZE


@dataclass(frozen=True)
class Multiple(_Arithmetic):
    """An integer attribute times a factor."""

    attribute: str
    factor: int = 1


@dataclass(frozen=True)
class ByChoice(_Arithmetic):
    """One size for each choice of an attribute, in the order of its choices."""

    attribute: str
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Expression(_Arithmetic):
    operation: str
    left: Any
    right: Any


Dim = int | Symbol | Multiple | ByChoice | Expression


def evaluate(
    dim: Any, leaf: Callable[[Any], _Size], combine: Callable[[str, _Size, _Size], _Size]
) -> _Size:
    """One walk serves numbers, ONNX's names, TensorRT's expressions and generated text."""
    if not isinstance(dim, Expression):
        return leaf(dim)
    left, right = (evaluate(one, leaf, combine) for one in (dim.left, dim.right))
    return combine(dim.operation, left, right)


def leaves(dim: Any) -> Iterator[Any]:
    if isinstance(dim, Expression):
        yield from leaves(dim.left)
        yield from leaves(dim.right)
    else:
        yield dim


def combined(operation: str, left: int | str | None, right: int | str | None) -> int | str | None:
    """A number, or else a name for the result, such as "batch*2", or else unknown."""
    if right == 0 and operation.endswith("DIV"):
        raise InputError("a size would be divided by 0")
    if isinstance(left, int) and isinstance(right, int):
        return OPERATIONS[operation](left, right)
    if left is None or right is None:
        return None
    if right == _NEUTRAL.get(operation):
        return left
    if operation not in _SIGNS:
        return f"{operation.lower()}({left},{right})"
    left, right = (
        one if str(one).replace("_", "").isalnum() else f"({one})" for one in (left, right)
    )
    return f"{left}{_SIGNS[operation]}{right}"
