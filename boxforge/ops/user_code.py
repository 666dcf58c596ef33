"""Turns an exception in a user's function into an error that says where it is."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from boxforge.errors import BoxforgeError, InputError
from boxforge.ops.chains import Decline
from boxforge.ops.schema import Op


@contextlib.contextmanager
def blaming(op: Op, part: str) -> Iterator[None]:
    """`part` is "rule", "reference" or the like."""
    try:
        yield
    except (BoxforgeError, Decline):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [one for one in frames if one.filename == str(op.declared_in)]
        where = f"{own[-1].filename}, line {own[-1].lineno}" if own else op.declared_in
        raise InputError(
            f"the {part} of {op.name} failed ({where}): {type(error).__name__}: {error}"
        ) from None
