"""Holds a run on the CPU executor to a GPU's rules: plugins/executor/device_guard.cpp."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Mapping
from pathlib import Path

from boxforge.op_checks.case import Case
from boxforge.op_checks.memory import MARGIN, Guarded
from boxforge.op_checks.results import Cause, Fault

_HOST_ACCESS, _HOST_POINTER, _MISALIGNED = range(1, 4)


class _Span(ctypes.Structure):
    _fields_ = (("start", ctypes.c_size_t), ("size", ctypes.c_size_t))


class _Breach(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kind", "index", "offset", "alignment", "line")),
        ("file", ctypes.c_char_p),
    )


@contextlib.contextmanager
def as_device_memory(
    library: ctypes.CDLL, buffers: Mapping[str, Guarded], kernel: str, case: Case
) -> Iterator[None]:
    """A breach outranks the error that stopped the run. A real GPU's library has no guard."""
    if not hasattr(library, "executor_guard_begin"):
        yield
        return
    spans = (_Span * len(buffers))(
        *(_Span(buffer.address, buffer.size) for buffer in buffers.values())
    )
    library.executor_guard_begin(spans, len(spans), ctypes.c_size_t(MARGIN))
    try:
        yield
    finally:
        library.executor_guard_end(ctypes.byref(breach := _Breach()))
        if breach.kind:
            raise _fault(breach, list(buffers), kernel, case) from None


def _fault(breach: _Breach, names: list[str], kernel: str, case: Case) -> Fault:
    if breach.kind == _HOST_ACCESS:
        detail = f"run reads or writes {names[breach.index]} itself, outside a launch"
        return Fault(Cause.HOST_ACCESS, detail, case)
    if breach.kind == _HOST_POINTER:
        detail = (
            f"argument {breach.index} after the tiling, in a launch of the {kernel} kernel, "
            "points into no tensor or scratch buffer"
        )
        return Fault(Cause.HOST_POINTER, detail, case)
    file = Path((breach.file or b"").decode(errors="replace")).name
    detail = (
        f"the {kernel} kernel uses byte {breach.offset:,} of {names[breach.index]} as a type that "
        f"needs a multiple of {breach.alignment}, at {file}, line {breach.line}"
    )
    return Fault(Cause.MISALIGNED, detail, case)
