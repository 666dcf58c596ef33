"""The C interface of plugins/include/boxforge/boxforge.h, on NumPy arrays."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import boxforge.native
from boxforge.errors import InputError, MissingCapabilityError
from boxforge.ops.schema import Op, Values

#: The values of bf_type.
TYPE_CODES = {np.dtype(name): code for code, name in enumerate(["f4", "f2", "i4", "u1"])}
_MAX_RANK = 8


class _Field(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int),
        ("length", ctypes.c_int32),
    )


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int),
        ("layout", ctypes.c_int),
        ("rank", ctypes.c_int32),
        ("dims", ctypes.c_int64 * _MAX_RANK),
    )


def field_array(value: Any) -> np.ndarray:
    """An attribute's value as TensorRT's ONNX parser hands it to a plugin."""
    if isinstance(value, (str, bytes)):
        text = value.encode() if isinstance(value, str) else value
        return np.frombuffer(text + b"\0", np.uint8)
    array = np.atleast_1d(value)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


@functools.cache
def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    library.bf_last_error.restype = ctypes.c_char_p
    library.bf_op_destroy.restype = None
    return library


@functools.cache
def cpu_library() -> ctypes.CDLL:
    # An editable install keeps the sources and the compiled files in two folders.
    for folder in boxforge.native.__path__:
        path = Path(folder) / "lib" / "libboxforge_cpu.so"
        if path.is_file():
            return open_library(path)
    raise MissingCapabilityError("the CPU library is not built: install boxforge with pip")


class NativeOp:
    """An op of a library that works on host memory. Calls release the GIL."""

    def __init__(self, op: Op, values: Values, library: ctypes.CDLL | None = None) -> None:
        self._op, self._values = op, op.check_attributes(values)
        self._library = library or cpu_library()
        arrays = {name: field_array(value) for name, value in self._values.items()}
        fields = (_Field * len(arrays))(
            *(
                _Field(name.encode(), array.ctypes.data, TYPE_CODES[array.dtype], array.size)
                for name, array in arrays.items()
            )
        )
        self._handle = ctypes.c_void_p()
        self._call("create", op.name.encode(), fields, len(fields), ctypes.byref(self._handle))
        weakref.finalize(self, self._library.bf_op_destroy, self._handle)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = [np.require(array, requirements=["C", "A"]) for array in inputs]
        shapes: list[Any] = self._op.output_shapes(self._values, [one.shape for one in inputs])
        slots = self._op.output_slots(self._values)
        given, size = _describe(inputs), ctypes.c_size_t()
        self._call("workspace_size", self._handle, given, len(given), ctypes.byref(size))
        outputs = [
            self._allocate(*pair) for pair in zip(shapes, (s.dtype for s in slots), strict=True)
        ]
        workspace = self._allocate([size.value], "uint8")
        memory = ctypes.c_void_p(workspace.ctypes.data)
        self._call(
            "run", self._handle, given, len(given), _describe(outputs), len(outputs), memory, None
        )
        return outputs

    def _allocate(self, shape: Sequence[int], dtype: str) -> np.ndarray:
        return np.empty(shape, dtype)

    def _call(self, function: str, *arguments: Any) -> None:
        if getattr(self._library, f"bf_op_{function}")(*arguments) != 0:
            raise InputError(self._library.bf_last_error().decode(errors="replace"))


def _describe(arrays: Sequence[np.ndarray]) -> ctypes.Array[_Tensor]:
    def describe(array: np.ndarray) -> _Tensor:
        type_code = TYPE_CODES.get(array.dtype, len(TYPE_CODES))
        dims = (ctypes.c_int64 * _MAX_RANK)(*array.shape)
        return _Tensor(array.ctypes.data, type_code, 0, array.ndim, dims)

    return (_Tensor * len(arrays))(*map(describe, arrays))
