"""Feeds real images to Polygraphy's runners. In its random input a detector finds nothing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from polygraphy.logger import G_LOGGER

from boxforge.artifact.model import default_thresholds
from boxforge.errors import InputError
from boxforge.feeding import ImageFeeder, PreprocessingLike, find_samples
from boxforge.files.writing import StrPath
from boxforge.polygraphy.sources import ModelLike, engine_at, model_from, reported


class ImageLoader:
    """One batch at a time. The last image fills up a batch of a fixed size."""

    def __init__(
        self, model: ModelLike, images: StrPath, preprocessing: PreprocessingLike = None
    ) -> None:
        with reported():
            model = engine.model if (engine := engine_at(model)) else model_from(model)
            if not (samples := find_samples(model, images)):
                raise InputError(f"the model takes no image, and {images} holds no tensor files")
            self._feeder = ImageFeeder(model, samples, preprocessing)
        given = {*self._feeder.spec.inputs, *(name for one in samples for name in one.columns)}
        self._thresholds = {
            n: one for n, one in default_thresholds(model).items() if n not in given
        }

    def __len__(self) -> int:
        return -(-len(self._feeder.names) // self._feeder.batch)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        feeder, batch = self._feeder, self._feeder.batch
        for line in feeder.resolved.lines():
            G_LOGGER.info(f"Preprocessing: {line}")
        for iteration in range(len(self)):
            indices = range(len(feeder.names))[iteration * batch : (iteration + 1) * batch]
            names = ", ".join(feeder.names[index] for index in indices)
            G_LOGGER.info(f"Feeding iteration {iteration}: {names}")
            with reported():
                items = [feeder.item(index) for index in indices]
                feeds = feeder.feeds(items + items[-1:] * (batch - len(items)))
            yield feeds | self._thresholds
