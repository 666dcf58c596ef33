"""Reading and writing boxforge's own JSON files, each of which has a `format` version."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from boxforge.errors import InputError

T = TypeVar("T")


class DamagedError(InputError):
    """A stored file does not have the keys and types of its format."""


class _Versioned(msgspec.Struct):
    format: int


def check_format(version: int, newest: int, owner: object) -> None:
    if version > newest:
        raise InputError(f"{owner} has format {version}: it needs a newer boxforge")


def parsed_json(content: str | bytes, name: object) -> Any:
    # msgspec's own parser refuses the lone surrogates that stand for a file name's odd bytes.
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        raise DamagedError(f"{name} is damaged") from None


def validated(table: Any, kind: type[T], newest: int, name: object, owner: object = None) -> T:
    """Parsed JSON as a `kind`: a dataclass or a Struct, whose `__post_init__` may raise ValueError.

    Unknown keys are ignored. The messages say that `name` is damaged, or that `owner`, by default
    the same, has a format above `newest`.
    """
    try:
        check_format(msgspec.convert(table, _Versioned).format, newest, owner or name)
        return msgspec.convert(table, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise DamagedError(f"{name} is damaged") from error


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
