"""What the models are run on: images, or made-up scenes for a model that takes boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxforge.errors import InputError
from boxforge.feeding import ImageFeeder, Sample
from boxforge.files.writing import StrPath
from boxforge.graph_rewrite import Recognition
from boxforge.graph_rewrite.detector.nms.scenes import SceneMaker
from boxforge.graph_rewrite.detector.tail import Arrays
from boxforge.images import find_images
from boxforge.models import ImageInput
from boxforge.preprocessing import Preprocessing
from boxforge.rules import NmsRules
from boxforge.verify.sides import Group

_SCENES, _EXTENT = 16, 640


def images_for(model: onnx.ModelProto, images: StrPath | None) -> list[Path]:
    if images is None and ImageInput.find(model):
        raise InputError("the model takes images: give a folder of them with --images")
    return find_images(Path(images)) if images is not None and ImageInput.find(model) else []


class SceneFeeder:
    def __init__(
        self, found: Recognition, rules: NmsRules, constants: Arrays | None = None
    ) -> None:
        self._feeds = {**found.feeds, **(constants or {})}
        self._found, self._threshold = found, rules.score_threshold
        self.names, self.batch = [f"scene {index}" for index in range(_SCENES)], 1
        self._is_direct = set(found.decoded.table.names) <= set(found.feeds)
        self.description = "generated crowded scenes" if self._is_direct else "random tensors"
        if isinstance(found.batch, int):
            self.batch = found.batch

    def item(self, index: int) -> np.ndarray:
        return np.array(index)

    def feeds(self, items: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        feeds, view = dict(self._feeds), self._found.decoded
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


@dataclass(frozen=True)
class SavedFeeder:
    """Between two sets of saved results, nothing runs."""

    names: Sequence[str]
    keys: Sequence[str]
    description: str

    def item(self, index: int) -> None:
        return None

    def feeds(self, items: Sequence[Any]) -> dict[str, np.ndarray]:
        return {}


Feeder = ImageFeeder | SceneFeeder | SavedFeeder


def keys_of(feeder: Feeder, indices: Sequence[int]) -> list[str]:
    if isinstance(feeder, ImageFeeder):
        return [feeder.samples[index].digest() for index in indices]
    keys = feeder.keys if isinstance(feeder, SavedFeeder) else feeder.names
    return [keys[index] for index in indices]


def group_of(feeder: Feeder, indices: Sequence[int], is_needed: bool = True) -> Group:
    items = [feeder.item(index) if is_needed else None for index in indices]
    return Group(lambda: keys_of(feeder, indices), items, feeder.feeds)


def feeder_for(
    model: onnx.ModelProto,
    found: Recognition,
    rules: NmsRules,
    samples: Sequence[Sample | Path],
    spec: Preprocessing,
) -> Feeder:
    given = ImageFeeder(model, samples, spec)
    feeder: ImageFeeder | SceneFeeder = given
    if not (found.image or samples):
        feeder = SceneFeeder(found, rules, given.feeds([{}] * given.batch))
        feeder.description += f"; {given.description}" * bool(given.description)
    if found.source_nms and (fed := found.source_nms.fed):
        feeder.description += f"; the rules set {', '.join(map(str, fed.values()))}"
    return feeder
