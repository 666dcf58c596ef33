"""Writes a model: as one file if it fits, and otherwise with its weights in NAME.data."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import onnx

from boxforge.errors import InputError
from boxforge.files.basics import real_path
from boxforge.files.writing import check_output, staged, staged_file
from boxforge.graph.io import weights
from boxforge.graph.io.external import data_files
from boxforge.graph.io.parsing import parse
from boxforge.graph.io.tensors import byte_size
from boxforge.graph.io.variants import with_stored_names

#: Bytes. Protobuf's limit, less room for what the tools that read it add.
LARGEST_SINGLE_FILE = 2_000_000_000


def data_name(model_name: str) -> str:
    return f"{model_name}.data"


def needs_data_file(model: onnx.ModelProto) -> bool:
    mapped = sum(map(byte_size, weights.mapped_tensors(model.graph)))
    return bool(mapped) and mapped + model.ByteSize() > LARGEST_SINGLE_FILE


def embed_if_it_fits(model: onnx.ModelProto) -> None:
    """Makes it an ordinary message, in place, for code that knows nothing of mapped weights."""
    if not needs_data_file(model):
        for tensor in weights.mapped_tensors(model.graph):
            weights.embed(tensor, bytes(weights.bytes_of(tensor)))


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """Into a staging or scratch folder. `write_model` is for any other."""
    model = with_stored_names(model)
    if weights.is_large(model.graph):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        embed_if_it_fits(model)
    if mapped := list(weights.mapped_tensors(model.graph)):
        with path.with_name(name := data_name(path.name)).open("wb") as file:
            for tensor in mapped:
                file.write(bytes(-file.tell() % weights.ALIGNMENT))
                offset, length = file.tell(), file.write(weights.bytes_of(tensor))
                weights.set_location(tensor, location=name, offset=offset, length=length)
    path.write_bytes(model.SerializeToString())


def check_data_output(path: Path, inputs: Iterable[Path], force: bool = False) -> None:
    """Without `force`, only the data of the model that `path` replaces may be written over."""
    target = real_path(path)
    check_output(data := target.with_name(data_name(target.name)), inputs)
    if os.path.lexists(data) and not force:
        with contextlib.suppress(InputError):
            if data in data_files(parse(target), target):
                return
        raise InputError(
            f"{data} is in the way of the weights: move it, choose another output, or give --force"
        )


def write_model(
    model: onnx.ModelProto, path: Path, inputs: Iterable[Path] = (), force: bool = False
) -> None:
    """Whole or not at all, and never over one of `inputs`."""
    check_output(path, inputs := list(inputs))
    if not needs_data_file(model):
        with staged_file(path) as new:
            save_model(model, new)
        return
    check_data_output(path, inputs, force)
    target = real_path(path)
    with staged(target.parent, [data_name(target.name), target.name]) as staging:
        save_model(model, staging / target.name)
