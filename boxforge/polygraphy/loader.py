"""Feeds real images to Polygraphy's runners. In its random input a detector finds nothing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from polygraphy.logger import G_LOGGER

from boxforge.artifact.model import ConvertedModel
from boxforge.errors import InputError
from boxforge.feeding import ImageFeeder, PreprocessingLike, find_samples
from boxforge.files.writing import StrPath
from boxforge.polygraphy.sources import ModelLike, model_or_engine, reported


class ImageLoader:
    """One batch at a time. The last image fills up a batch of a fixed size."""

    def __init__(
        self, model: ModelLike, images: StrPath, preprocessing: PreprocessingLike = None
    ) -> None:
        with reported():
            source = model_or_engine(model)
            fed = source.model if isinstance(source, ConvertedModel) else source.interface
            if not (samples := find_samples(fed, images)):
                raise InputError(f"the model takes no image, and {images} holds no tensor files")
            self._feeder = ImageFeeder(fed, samples, preprocessing)
        given = {
            *self._feeder.spec.inputs,
            *(name for sample in samples for name in sample.columns),
        }
        self._thresholds = {
            name: value for name, value in source.thresholds.items() if name not in given
        }

    def __len__(self) -> int:
        return -(-len(self._feeder.names) // self._feeder.batch)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        for line in self._feeder.resolved.lines():
            G_LOGGER.info(f"Preprocessing: {line}")
        with reported():
            for iteration, (feeds, indices) in enumerate(self._feeder.batches()):
                names = ", ".join(self._feeder.names[index] for index in indices)
                G_LOGGER.info(f"Feeding iteration {iteration}: {names}")
                yield feeds | self._thresholds
