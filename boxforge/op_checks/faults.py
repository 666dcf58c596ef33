"""What a check can find. docs/check-op.md explains each cause."""

from __future__ import annotations

from enum import Enum


class Cause(Enum):
    FROZEN = "a dynamic dimension is frozen to a number"
    NEGATIVE_OFFSET = "a negative tiling offset"
    MISSED_TILE = "a missed last tile"
    WRITE_PAST_END = "a write past the end"
    OVERLAP = "two live scratch buffers overlap"
    LIFETIME = "a wrong scratch lifetime"
    READ_PAST_END = "a read past the end"
    UNSET_READ = "a read of memory that nothing wrote"
    UNWRITTEN = "an output is not fully written"
    INPUT_CHANGED = "a write to an input"
    HOST_ACCESS = "host code touches device memory"
    HOST_POINTER = "a kernel is given host memory"
    MISALIGNED = "a misaligned access"
    RACE = "a race"
    WRONG_VALUES = "wrong values"
    WRONG_SHAPE = "a wrong shape"
    WORKSPACE = "the workspace shrinks as a shape grows"
    REFUSED = "the kernel stops with an error"
    CRASH = "a crash"
    ENDLESS = "an endless loop"
    PYTHON = "the declaration's Python fails"
    GRADIENT = "a wrong gradient"
    GRAPH = "the op fails in a graph"
    RULE = "a rule fails"
    MODEL = "the whole model fails"


class Fault(Exception):
    """It ends the check of one op, since whatever fails after it most likely follows from it."""

    def __init__(self, cause: Cause, detail: str, case: object = None) -> None:
        super().__init__(detail)
        self.cause, self.detail, self.case = cause, detail, case

    def __str__(self) -> str:
        return f"{self.cause.value}: {self.detail}" + f". Case: {self.case}" * bool(self.case)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
