"""The CPU library that suits this processor, and its ops on NumPy arrays."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import numpy as np

import boxforge.native
from boxforge.errors import InputError, MissingCapabilityError
from boxforge.native.library import CompiledOp, address_of, open_library
from boxforge.ops.schema import Op, Values

#: Slowest first. The baseline is SSE2 on x86-64 and NEON on aarch64.
VARIANTS = ("baseline", "avx2", "avx512")
_MOST_THREADS = 1024


def usable_variants() -> tuple[str, ...]:
    best = variant_library("baseline").bf_cpu_best_variant().decode()
    return VARIANTS[: VARIANTS.index(best) + 1]


def chosen_variant() -> str:
    usable = usable_variants()
    chosen = os.environ.get("BOXFORGE_SIMD") or usable[-1]
    if chosen not in usable:
        raise MissingCapabilityError(
            f"BOXFORGE_SIMD is {chosen!r}, but this processor runs only {', '.join(usable)}"
        )
    return chosen


@functools.cache
def variant_library(variant: str) -> ctypes.CDLL:
    name = "libboxforge_cpu.so" if variant == "baseline" else f"libboxforge_cpu_{variant}.so"
    # An editable install keeps the sources and the compiled files in two folders.
    paths = [Path(folder, "lib", name) for folder in boxforge.native.__path__]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise MissingCapabilityError("the CPU library is not built: install boxforge with pip")
    library = open_library(path)
    pointer, integer, real = ctypes.c_void_p, ctypes.c_int32, ctypes.c_float
    limits = real, real, integer, integer, integer
    library.bf_cpu_nms.argtypes = pointer, pointer, pointer, integer, integer, *limits, pointer
    library.bf_cpu_best_variant.restype = ctypes.c_char_p
    library.bf_cpu_set_threads(len(os.sched_getaffinity(0)))
    return library


@functools.cache
def cpu_library() -> ctypes.CDLL:
    return variant_library(chosen_variant())


def set_num_threads(count: int) -> None:
    """Limits the threads of one native call. The default is one for each core of the process."""
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f"the number of threads must be a positive integer, not {count!r}")
    cpu_library().bf_cpu_set_threads(min(int(count), _MOST_THREADS))


def native_array(array: np.ndarray) -> np.ndarray:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


class NativeOp(CompiledOp):
    """An op of a library that works on host memory."""

    def __init__(
        self,
        op: Op,
        values: Values,
        library: ctypes.CDLL | None = None,
        workspace_revision: int | None = None,
    ) -> None:
        super().__init__(op, values, library or cpu_library(), workspace_revision)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = [native_array(array) for array in inputs]
        plan = self.plan(tuple([(array.shape, array.dtype) for array in inputs]))
        outputs = [self._allocate(shape, dtype) for shape, dtype in plan.outputs]
        workspace = self._allocate((plan.workspace_size,), "uint8")
        plan.run([address_of(array) for array in inputs + outputs], address_of(workspace))
        return outputs

    def _allocate(self, shape: Sequence[int], dtype: str) -> np.ndarray:
        return np.empty(shape, dtype)
