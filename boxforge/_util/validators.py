"""Checks on the values in a user's tables and arguments. Each raises InputError."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from boxforge._util.spelling import suggestion
from boxforge.errors import InputError

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def check_keys(what: str, table: Any, known: Collection[str]) -> None:
    if not isinstance(table, Mapping):
        raise InputError(f"{what} must be a table, not {table!r}")
    for key in table:
        if key not in known:
            raise InputError(f"{what} has no key {key!r}: {suggestion(key, known)}")


def check_choice(key: str, value: Any, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{key} cannot be {value!r}: {suggestion(value, choices)}")
    return value


def check_integer(key: str, value: Any, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise InputError(f"{key} must be an integer from {low} to {high}, not {value!r}")
    return value


def check_number(key: str, value: Any, positive: bool = False) -> float:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not (is_number and abs(value) <= LARGEST_FLOAT32) or (positive and np.float32(value) <= 0):
        kind = "positive" if positive else "finite"
        raise InputError(f"{key} must be a {kind} number, not {value!r}")
    return float(value)


def check_numbers(key: str, value: Any, positive: bool = False) -> tuple[float, ...]:
    """A list of numbers, or one number for a list of one."""
    if not (isinstance(value, (list, tuple)) and value):
        return (check_number(key, value, positive),)
    return tuple(check_number(f"each of {key}", number, positive) for number in value)
