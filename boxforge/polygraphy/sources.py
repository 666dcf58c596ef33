"""What the Polygraphy objects take from the model that they are given, and how they refuse it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from boxforge._util.validators import check_choice
from boxforge.artifact.model import ConvertedModel, checked_overrides
from boxforge.engine.stored import StoredEngine, is_engine
from boxforge.errors import InputError
from boxforge.files.writing import StrPath
from boxforge.models import read_model
from boxforge.rules import NmsRules
from boxforge.runners.rounding import precision_of
from boxforge.verify.settings import ToleranceLike
from boxforge.verify.tolerance import TOLERANCES, Tolerance, changed, parse_tolerance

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


def model_or_engine(given: ModelLike) -> ConvertedModel | StoredEngine:
    if isinstance(given, (str, os.PathLike)) and is_engine(Path(given)):
        return StoredEngine.at(Path(given))
    return ConvertedModel(model_from(given))


def model_from(given: ModelLike) -> onnx.ModelProto:
    if isinstance(given, (str, os.PathLike)):
        return read_model(Path(given))
    model = given() if callable(given) else given
    if not isinstance(model, onnx.ModelProto):
        raise InputError(f"expected an ONNX model, its path or its loader, not {type(model)}")
    return model


@dataclass(frozen=True)
class Criteria:
    precision: str
    tolerance: Tolerance
    #: Without them, no difference can be told to be borderline.
    rules: NmsRules | None
    #: From the units of det_boxes to pixels, along x and along y.
    to_pixels: tuple[float, float]

    @classmethod
    def of(
        cls,
        model: ModelLike | None,
        precision: str | None,
        tolerance: Tolerance | ToleranceLike,
        rules: NmsRules | Mapping[str, Any] | None,
    ) -> Criteria:
        own_precision, own_rules, units = "fp32", None, None
        if model is not None:
            source = model_or_engine(model)
            if isinstance(source, ConvertedModel):
                own_precision = precision_of(source.model, source.model)
                own_rules = source.nms.rules if source.nms else None
            else:
                own_precision, own_rules = source.precision, source.rules
            units = source.record.box_units
        named, changes = parse_tolerance(None if isinstance(tolerance, Tolerance) else tolerance)
        precision = check_choice("the precision", named or precision or own_precision, TOLERANCES)
        if isinstance(rules, Mapping):
            rules = replace(own_rules or NmsRules(), **checked_overrides(rules))
        if not isinstance(tolerance, Tolerance):
            tolerance = changed(TOLERANCES[precision], changes)
        x, y = units or (1, 1)
        return cls(precision, tolerance, rules or own_rules, (1 / x, 1 / y))
