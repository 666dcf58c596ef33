"""Reads a model's external data. Older releases of onnx follow a link out of its folder."""

from __future__ import annotations

import contextlib
import math
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import TensorProto

from boxforge.errors import InputError
from boxforge.graph.io import weights
from boxforge.graph.io.parsing import LFS_POINTER
from boxforge.graph.io.tensors import byte_size, is_external, label, stored_tensors

#: Bytes of weights in all, and of those that cannot be mapped outside the message.
MOST_WEIGHTS, MOST_EMBEDDED = 64 << 30, 1 << 30
#: Each keeps descriptors open, and PyTorch may write a file for every tensor.
_MOST_MAPPED_FILES = 32


class _Place(NamedTuple):
    file: Path
    offset: int


def data_files(model: onnx.ModelProto, path: Path) -> Iterator[Path]:
    """Those that the model at `path` names, and may read."""
    for location in dict.fromkeys(_entries(tensor).get("location") for tensor in _external(model)):
        with contextlib.suppress(InputError):
            yield _file_at(path, location or "")


def with_data(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Checks all external data, then reads it, or for a large model maps it. Changes `model`."""
    stored = list(stored_tensors(model))
    if (total := sum(map(byte_size, stored))) > MOST_WEIGHTS:
        raise InputError(f"it has {total >> 30} GB of weights; the limit is {MOST_WEIGHTS >> 30}")
    places = [_place(path, tensor) for tensor in stored if is_external(tensor)]
    widened = sum(max(byte_size(tensor), 4 * math.prod(tensor.dims)) for tensor in stored)
    if not ((is_large := widened > weights.LARGE_MODEL) or places):
        return model
    if is_large:
        _constants_to_initializers(model)
    mapped = [tensor for tensor in model.graph.initializer if is_large and weights.can_map(tensor)]
    if (rest := total - sum(map(byte_size, mapped))) > MOST_EMBEDDED and places:
        raise InputError(
            f"{rest >> 20:,} MB of its weights lie in subgraphs, functions, small tensors or rare "
            f"types, and the limit for those is {MOST_EMBEDDED >> 20:,}"
        )
    later = set(map(id, mapped))  # A message keeps its identity while `mapped` refers to it.
    initializers = {id(tensor): tensor for tensor in model.graph.initializer}
    try:
        for tensor in [tensor for tensor in _external(model) if id(tensor) not in later]:
            weights.embed(tensor, _read(_place(path, tensor), byte_size(tensor)))
            if id(tensor) not in initializers:
                # As onnx.load leaves it, since a calibration cache's key covers a node's bytes.
                tensor.data_location = onnx.TensorProto.DEFAULT
        _map(mapped, path)
    except PermissionError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    # Only a new message frees what the old one held.
    return onnx.ModelProto.FromString(model.SerializeToString()) if mapped else model


def _map(tensors: list[TensorProto], path: Path) -> None:
    files: dict[Path, weights.MappedFile] = {}
    for tensor in tensors:
        if not is_external(tensor):
            weights.map_copy(tensor, weights.values_of(tensor).data.cast("B"))
            continue
        file, offset = place = _place(path, tensor)
        if file not in files and len(files) < _MOST_MAPPED_FILES:
            files[file] = weights.MappedFile(file.open("rb"))
        if file in files and offset % (byte_size(tensor) // math.prod(tensor.dims)) == 0:
            weights.map_in_place(tensor, files[file], offset)
        else:
            weights.map_copy(tensor, memoryview(_read(place, byte_size(tensor))))


def _constants_to_initializers(model: onnx.ModelProto) -> None:
    """Paddle stores its weights in Constant nodes, and onnxruntime is only lent initializers."""
    graph = model.graph
    for index, node in reversed(list(enumerate(graph.node))):
        is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
        if is_constant and node.attribute and weights.can_map(node.attribute[0].t):
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]
            model.ir_version = max(model.ir_version, 4)  # Before it, they had to be inputs too.


def _external(model: onnx.ModelProto) -> Iterator[TensorProto]:
    return filter(is_external, stored_tensors(model))


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}


def _place(path: Path, tensor: TensorProto) -> _Place:
    entries, size = _entries(tensor), byte_size(tensor)
    file, name = _file_at(path, entries.get("location", "")), entries["location"]
    offset, length = entries.get("offset") or "0", entries.get("length") or str(size)
    if (
        not all(re.fullmatch("[0-9]{1,19}", number) for number in (offset, length))
        or int(length) != size
    ):
        raise InputError(
            f"it is damaged: {label(tensor.name)} takes {size:,} bytes, but its external data has "
            f"the offset {offset:.30} and the length {length:.30}"
        )
    try:
        if not stat.S_ISREG((status := file.stat()).st_mode):
            raise InputError(f"its external data {name} is not a file")
        if _read(_Place(file, 0), len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"its external data {name} is a Git LFS pointer: run `git lfs pull`")
    except FileNotFoundError:
        raise InputError(
            f"its external data {name} is missing: put that file beside the model, under that name"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read its external data {name}: {error.strerror}") from None
    if int(offset) + size > status.st_size:
        raise InputError(
            f"its external data {name} is truncated: it has {status.st_size:,} bytes, and "
            f"{label(tensor.name)} ends at {int(offset) + size:,}"
        )
    return _Place(file, int(offset))


def _file_at(path: Path, location: str) -> Path:
    """A model that is a link has two folders: Hugging Face's cache links it and its data alike."""
    if not location or "\0" in location:
        raise InputError("it is damaged: its external data has no file name")
    folders = Path(os.path.realpath(path.parent)), Path(os.path.realpath(path)).parent
    named = next((n / location for n in folders if os.path.lexists(n / location)), None)
    file = Path(os.path.realpath(named or folders[0] / location))
    if Path(location).is_absolute() or not any(map(file.is_relative_to, folders)):
        raise InputError(
            f"its external data {location} is an absolute path or leads outside the model's "
            "folder, and is not read: save the model with its data beside it"
        )
    return file


def _read(place: _Place, size: int) -> bytes:
    with place.file.open("rb") as file:
        file.seek(place.offset)
        return file.read(size)
