"""The files that the commands read, which no output may replace."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx

from boxforge.feeding import Sample, checked_samples, sample_files
from boxforge.files.writing import StrPath
from boxforge.models import model_files


def samples_if_given(model: onnx.ModelProto, place: StrPath | None) -> list[Sample] | None:
    return None if place is None else checked_samples(model, place)


def files_read(model: Path, calibration: StrPath | None, *places: StrPath | None) -> Iterator[Path]:
    yield from model_files(model)
    if calibration:
        yield Path(calibration)
    for place in filter(None, places):
        yield from sample_files(Path(place))
