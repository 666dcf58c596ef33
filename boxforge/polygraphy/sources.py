"""Opens the model that the Polygraphy objects are given, and reports errors as Polygraphy does."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from boxforge.engine.stored import StoredEngine, is_engine
from boxforge.errors import InputError
from boxforge.files.writing import StrPath
from boxforge.models import read_model

#: A file, a model, or one of Polygraphy's loaders.
ModelLike = StrPath | onnx.ModelProto | Callable[[], onnx.ModelProto]


class RefusedError(InputError, PolygraphyException):
    """The `polygraphy` command ends on this without a traceback, and prints nothing of it."""


@contextlib.contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except RefusedError:
        raise
    except InputError as error:
        G_LOGGER.error(str(error))
        raise RefusedError(str(error)) from None


def engine_at(given: ModelLike) -> StoredEngine | None:
    is_file = isinstance(given, (str, os.PathLike))
    return StoredEngine.at(Path(str(given))) if is_file and is_engine(Path(str(given))) else None


def model_from(given: ModelLike) -> onnx.ModelProto:
    if isinstance(given, (str, os.PathLike)):
        return read_model(Path(given))
    model = given() if callable(given) else given
    if not isinstance(model, onnx.ModelProto):
        raise InputError(f"expected an ONNX model, its path or its loader, not {type(model)}")
    return model
