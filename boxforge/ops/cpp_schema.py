"""A declaration as the initialiser of a C++ OpSchema (plugins/core/schema.hpp)."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from boxforge.ops.schema import (
    LARGEST_SIZE,
    Attribute,
    ByChoice,
    Multiple,
    Op,
    Symbol,
    Tensor,
    evaluate,
)


def cpp_schema(op: Op, is_plugin: bool = True) -> str:
    lines = [f'{{"{op.name}", "{op.version}", {json.dumps(is_plugin)},']
    for entries in (
        map(_attribute, op.attributes),
        map(_tensor, op.inputs),
        map(_tensor, op.outputs),
    ):
        lines += ["  {", *(f"    {entry}," for entry in entries), "  },"]
    return "\n".join([*lines, "}"])


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(str(item) for item in items) + "}"


def _attribute(attribute: Attribute) -> str:
    default = None if attribute.default is None else attribute.check(attribute.default)
    if attribute.kind == "choice" and default is not None:
        default = attribute.choices.index(default)
    defaults = [] if default is None else default if isinstance(default, tuple) else [default]
    return _braces(
        [
            json.dumps(attribute.name),
            f"AttributeKind::k{attribute.kind.title()}",
            _braces(defaults),
            attribute.low,
            attribute.high,
            _braces(map(json.dumps, attribute.choices)),
            attribute.max_length,
        ]
    )


def _leaf(dim: Any) -> str:
    if isinstance(dim, Symbol):
        numbers = [] if (dim.low, dim.high) == (0, LARGEST_SIZE) else [dim.low, dim.high]
        kind, name = "EntrySymbol" if dim.per_entry else "Symbol", dim.name
    elif isinstance(dim, Multiple):
        kind, name, numbers = "Multiple", dim.attribute, [dim.factor]
    elif isinstance(dim, ByChoice):
        kind, name, numbers = "ByChoice", dim.attribute, list(dim.sizes)
    else:
        kind, name, numbers = ("Leading", "", []) if dim is ... else ("Fixed", "", [dim])
    return _braces([f"DimKind::k{kind}", json.dumps(name), _braces(numbers)])


def _expression(operation: str, *operands: str) -> str:
    head = ["DimKind::kExpression", '""', "{}", f"Operation::k{operation}"]
    return _braces([*head, _braces(operands)])


def _tensor(tensor: Tensor) -> str:
    texts = map(json.dumps, [tensor.each, *(tensor.when or ("", ""))])
    dims = _braces(evaluate(dim, _leaf, _expression) for dim in tensor.dims)
    return _braces([json.dumps(tensor.name), f"TypeRule::k{tensor.dtype.title()}", dims, *texts])
