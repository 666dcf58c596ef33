"""Turns an exception in a user's function into an error that says where it is."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from boxforge.errors import BoxforgeError, InputError
from boxforge.ops.chains import Decline
from boxforge.ops.schema import Op


def line_in(file: Path | None, error: Exception) -> int | None:
    """The last line of that file which the error passed through."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame.lineno for frame in frames if frame.filename == str(file)), None)


@contextlib.contextmanager
def blaming(op: Op, part: str) -> Iterator[None]:
    """`part` is "rule", "reference" or the like."""
    try:
        yield
    except (BoxforgeError, Decline):
        raise
    except Exception as error:
        line = line_in(op.declared_in, error)
        where = f"{op.declared_in}, line {line}" if line else op.declared_in
        raise InputError(
            f"the {part} of {op.name} failed ({where}): {type(error).__name__}: {error}"
        ) from None
