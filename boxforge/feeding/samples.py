"""Finds the samples in a folder or a file: images, or the entries of tensor files."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from boxforge import images
from boxforge.errors import InputError
from boxforge.feeding import tensor_files
from boxforge.feeding.slots import Slots
from boxforge.feeding.tensor_files import StoredArray, TensorReader, stored_arrays
from boxforge.files.finding import files_below
from boxforge.files.writing import StrPath
from boxforge.models import ImageInput, ModelOrInterface


@dataclass(frozen=True)
class InputArray:
    """The array that feeds an input. One with a single entry serves every sample of its file."""

    array: StoredArray
    count: int
    entry: tuple[int, ...]
    #: Whether its file holds nothing else.
    is_alone: bool


@dataclass(frozen=True)
class Sample:
    """One image, or one entry of a tensor file. It holds no pixels."""

    name: str
    path: Path
    index: int = 0
    #: By input name. An image has none.
    columns: Mapping[str, InputArray] = field(default_factory=dict, repr=False, compare=False)
    tensor_digest: str | None = field(default=None, repr=False)

    def digest(self) -> str:
        """The SHA-256 of its content, whatever its name and folder."""
        return self.tensor_digest or self._file_digest

    @functools.cached_property
    def _file_digest(self) -> str:
        try:
            return hashlib.sha256(self.path.read_bytes()).hexdigest()
        except OSError as error:
            raise InputError(f"cannot read the image {self.path}: {error.strerror}") from None

    def tensors(self, reader: TensorReader) -> dict[str, np.ndarray]:
        return {
            name: reader.read(column.array, self.index % column.count, column.count).reshape(
                column.entry
            )
            for name, column in self.columns.items()
        }


def find_samples(model: ModelOrInterface, place: StrPath | None) -> list[Sample]:
    """The images in and below `place`, or else the entries of its tensor files, all checked.

    For a model that takes no image only tensor files count, and there may be none.
    """
    takes_image = ImageInput.find(model) is not None
    if place is None:
        if takes_image:
            raise InputError("the model takes images: give a folder of them with --images")
        return []
    place = Path(place)
    files = sample_files(place)
    has_images = not all(map(is_tensor_file, files))
    if takes_image and (has_images or not files):
        if place.is_dir() and not files:
            raise InputError(
                f"{place} holds no images ({', '.join(images.SUFFIXES)}) and no tensor files "
                f"({', '.join(tensor_files.SUFFIXES)})"
            )
        return [Sample(path.name, path) for path in images.find_images(place)]
    slots = Slots.of(model) if any(map(is_tensor_file, files)) else None
    return [
        sample
        for path in files
        if slots and is_tensor_file(path)
        for sample in entries(path, slots)
    ]


def sample_files(place: Path) -> list[Path]:
    """The images and tensor files there, unopened."""
    if place.is_dir():
        return files_below(place, images.SUFFIXES + tensor_files.SUFFIXES)
    return [place]


def is_tensor_file(path: Path) -> bool:
    return path.suffix.lower() in tensor_files.SUFFIXES


def entries(path: Path, slots: Slots) -> list[Sample]:
    """Reads the file through once, so that a bad value stops the work before it starts."""
    columns = _columns(path, slots)
    count, samples = max(column.count for column in columns.values()), []
    for column in columns.values():
        if column.count not in (1, count):
            raise InputError(f"{column.array} has {column.count} samples, but another has {count}")
    with contextlib.closing(TensorReader()) as reader:
        for index in range(count):
            sample = Sample(
                f"{path.name}[{index}]" if count > 1 else path.name, path, index, columns
            )
            digest = hashlib.sha256()
            for name, values in sorted(sample.tensors(reader).items()):
                if not np.isfinite(values).all():
                    raise InputError(f"{columns[name].array} has NaN or infinity in sample {index}")
                digest.update(repr((name, values.dtype.name, values.shape)).encode())
                digest.update(values.tobytes())
            samples.append(replace(sample, tensor_digest=digest.hexdigest()))
    return samples


def _columns(path: Path, slots: Slots) -> dict[str, InputArray]:
    arrays = stored_arrays(path)
    named = {array.name: array for array in arrays if array.name in slots.by_name}
    if not named and len(arrays) == 1 and slots.main:
        named = {slots.main: arrays[0]}
    if not named:
        listed = ", ".join(array.name or "one unnamed array" for array in arrays) or "no array"
        raise InputError(
            f"{path} holds {listed}, but the model needs a .npz with {', '.join(slots.by_name)}"
        )
    return {
        name: InputArray(array, *slots.by_name[name].entries_in(array), len(arrays) == 1)
        for name, array in named.items()
    }
