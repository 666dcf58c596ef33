"""Going: use `recognise_model`, `finish_model` and `RewriteOptions` of boxforge.rewriting.

`files_read` and `samples_if_given` stay here for now.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import onnx

from boxforge.calib.options import Data
from boxforge.feeding import Sample, checked_samples, sample_files
from boxforge.files.writing import StrPath
from boxforge.graph_rewrite import Recognition
from boxforge.models import model_files
from boxforge.results import Rewrite
from boxforge.rewriting import RewriteOptions, finish_model, recognise_model

Choices = RewriteOptions


def rewrite_model(
    source: Path,
    original: onnx.ModelProto,
    choices: RewriteOptions,
    dequantise: bool = False,
    data: Data | None = None,
    after_recognition: Callable[[Recognition | None], object] | None = None,
) -> Rewrite:
    draft = recognise_model(source, original, choices, dequantise)
    if after_recognition:
        after_recognition(draft.found)
    return finish_model(draft, data)


def samples_if_given(model: onnx.ModelProto, place: StrPath | None) -> list[Sample] | None:
    return None if place is None else checked_samples(model, place)


def files_read(model: Path, calibration: StrPath | None, *places: StrPath | None) -> Iterator[Path]:
    yield from model_files(model)
    if calibration:
        yield Path(calibration)
    for place in filter(None, places):
        yield from sample_files(Path(place))
