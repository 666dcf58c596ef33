"""Moved to boxforge.ops.schema."""

# ruff: noqa: F401
from boxforge.ops.schema import (
    LARGEST_SIZE,
    OPERATIONS,
    ByChoice,
    Dim,
    Expression,
    Multiple,
    Symbol,
    combined,
    evaluate,
    leaves,
)
