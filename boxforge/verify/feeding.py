"""What the models are run on: images, or made-up scenes for a model that takes boxes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from boxforge.errors import InputError
from boxforge.files import StrPath
from boxforge.graph_rewrite import Recognition
from boxforge.graph_rewrite.scenes import SceneMaker
from boxforge.images import find_images, preprocess
from boxforge.models import ImageInput, sample_feeds
from boxforge.preprocessing import Preprocessing
from boxforge.rules import NmsRules

_SCENES, _EXTENT = 16, 640


def images_for(model: onnx.ModelProto, images: StrPath | None) -> list[Path]:
    if images is None and ImageInput.find(model):
        raise InputError("the model takes images: give a folder of them with --images")
    return find_images(Path(images)) if images is not None and ImageInput.find(model) else []


class ImageFeeder:
    def __init__(
        self, model: onnx.ModelProto, paths: Sequence[Path], spec: Preprocessing | None
    ) -> None:
        self._model, self._paths, self._image = model, paths, ImageInput.of(model)
        self._spec = spec or Preprocessing(scale=1 if self._image.dtype == "uint8" else 255)
        self.names, self.batch = [path.name for path in paths], self._image.shape[0]
        self.description = self._spec.describe(*self._image.shape[1:])

    def item(self, index: int) -> np.ndarray:
        return preprocess(self._paths[index], *self._image.shape[1:], self._spec)

    def feeds(self, items: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        images = np.stack(items)
        others = sample_feeds(self._model, self._image, images.shape)
        return others | {self._image.name: self._image.tensor(images)}


class SceneFeeder:
    def __init__(self, found: Recognition, rules: NmsRules) -> None:
        self._found, self._threshold = found, rules.score_threshold
        self.names, self.batch = [f"scene {index}" for index in range(_SCENES)], 1
        self._is_direct = set(found.decoded.table.names) <= set(found.feeds)
        self.description = "generated crowded scenes" if self._is_direct else "random tensors"
        if isinstance(found.batch, int):
            self.batch = found.batch

    def item(self, index: int) -> np.ndarray:
        return np.array(index)

    def feeds(self, items: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        feeds, view = dict(self._found.feeds), self._found.decoded
        rngs = [np.random.default_rng(int(item)) for item in items]
        if not self._is_direct:  # Few values are high, as with scores.
            tables = {name: one for name, one in feeds.items() if one.ndim > 1 and not one.any()}
            return feeds | {
                name: (rngs[0].random(one.shape) ** 8).astype(one.dtype)
                for name, one in tables.items()
            }
        shape, scenes = view.table.read(feeds).shape[1:], []
        for rng in rngs:
            maker = SceneMaker(view.columns, shape, _EXTENT, rng)
            maker.lowest_score = self._threshold / 2
            scenes.append(maker.table(maker.crowded(30)))
        return feeds | view.table.write(np.stack(scenes), feeds)


Feeder = ImageFeeder | SceneFeeder
