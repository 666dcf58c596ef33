"""The weights of a large model, memory-mapped while every pass works on the small message.

A message cannot pass 2 GB, and each copy of one copies its weights. So a mapped initializer has
only a location: "#" and the hash of its bytes. ONNX's checker takes "#" to mean that the caller
has the data, and with the hash, equal messages still mean equal models. The bytes are mapped from
the model's own files, or from a scratch file that has no name and goes when the process does.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from boxforge.errors import BoxforgeError, NoSpaceError
from boxforge.graph.io.tensors import byte_size, is_external

#: A model is large if its weights would take more bytes than this as float32, which passes make.
LARGE_MODEL = 512 << 20
#: Smaller tensors stay in the message, where shape inference can read them.
SMALLEST_MAPPED = 64 << 10
#: Bytes. It suits every type, and a page, so that other programs can map the data that we save.
ALIGNMENT = 4096
#: NumPy has them, and shape inference does not read them, as it does the wider integers.
_MAPPED_TYPES = (
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE),
    *(TensorProto.INT8, TensorProto.UINT8, TensorProto.BOOL),
)


class MappedFile:
    """It stays readable when the file is removed, or replaced by a later conversion."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._view = file, memoryview(b"")

    def part(self, offset: int, size: int) -> memoryview:
        if offset + size > len(self._view):
            self._view = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        return self._view[offset : offset + size]

    def append(self, content: memoryview) -> int:
        end = self._file.seek(0, os.SEEK_END)
        offset = self._file.seek(end + -end % ALIGNMENT)
        self._file.write(content)
        self._file.flush()
        return offset


_places: dict[str, tuple[MappedFile, int]] = {}
#: By process, as a forked one must not append to its parent's.
_scratch: dict[int, MappedFile] = {}
_lock = threading.Lock()


def can_map(tensor: TensorProto) -> bool:
    return tensor.data_type in _MAPPED_TYPES and byte_size(tensor) >= SMALLEST_MAPPED


def mapped_tensors(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    return (
        tensor
        for tensor in graph.initializer
        if is_external(tensor) and _key(tensor).startswith("#")
    )


def is_large(graph: onnx.GraphProto) -> bool:
    return next(mapped_tensors(graph), None) is not None


def is_at_hand(tensor: TensorProto) -> bool:
    """False for one that a caller loaded without its external data."""
    return not is_external(tensor) or _key(tensor) in _places


def values_of(tensor: TensorProto) -> np.ndarray:
    """Of any tensor, mapped or not. The array may be read-only."""
    if not is_external(tensor):
        return numpy_helper.to_array(tensor)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.frombuffer(bytes_of(tensor), dtype).reshape(tuple(tensor.dims))


def bytes_of(mapped: TensorProto) -> memoryview:
    if (key := _key(mapped)) not in _places:
        raise BoxforgeError(f"the data of {mapped.name} is not loaded: give the model as a file")
    file, offset = _places[key]
    return file.part(offset, byte_size(mapped))


def weight_for(graph: onnx.GraphProto, values: np.ndarray, name: str) -> TensorProto:
    """A new initializer for `graph`, which is mapped if the graph's others are."""
    tensor = TensorProto(name=name, dims=values.shape)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(values.dtype)
    if not (can_map(tensor) and is_large(graph)):
        return numpy_helper.from_array(values, name)
    map_copy(tensor, np.ascontiguousarray(values).data.cast("B"))
    return tensor


def widen(tensor: TensorProto) -> None:
    """Makes it float32, in place."""
    values = values_of(tensor).astype(np.float32)
    if is_external(tensor):
        tensor.data_type = TensorProto.FLOAT
        map_copy(tensor, values.data.cast("B"))
    else:
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def restore_locations(graph: onnx.GraphProto, earlier: onnx.GraphProto) -> None:
    """After the version converter, which drops them in onnx 1.17."""
    mapped = {tensor.name: tensor for tensor in mapped_tensors(earlier)}
    for tensor in graph.initializer:
        if tensor.name in mapped:
            tensor.CopyFrom(mapped[tensor.name])


def map_in_place(tensor: TensorProto, file: MappedFile, offset: int) -> None:
    # The newest place wins, as an earlier file may have been written over since.
    _places[_point_at(tensor, file.part(offset, byte_size(tensor)))] = file, offset


def map_copy(tensor: TensorProto, content: memoryview) -> None:
    key, process = _point_at(tensor, content), os.getpid()
    with _lock, NoSpaceError.naming(tempfile.gettempdir()):
        if process not in _scratch:
            _scratch[process] = MappedFile(tempfile.TemporaryFile())  # noqa: SIM115
        if key not in _places or _places[key][0] is not _scratch[process]:
            _places[key] = _scratch[process], _scratch[process].append(content)


def embed(tensor: TensorProto, content: bytes) -> None:
    """Puts an external tensor's data into the message."""
    tensor.raw_data = content
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def set_location(tensor: TensorProto, **entries: object) -> None:
    kept = {"name": tensor.name, "dims": list(tensor.dims), "data_type": tensor.data_type}
    tensor.CopyFrom(TensorProto(**kept, data_location=TensorProto.EXTERNAL))  # type: ignore[arg-type]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def _point_at(tensor: TensorProto, content: memoryview) -> str:
    set_location(tensor, location=(key := f"#{hashlib.sha256(content).hexdigest()}"))
    return key


def _key(tensor: TensorProto) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
