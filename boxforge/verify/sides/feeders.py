"""What the models are run on: images, or made-up scenes for a model that takes boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxforge._util.types import Tensors
from boxforge.feeding import ImageFeeder, Sample
from boxforge.graph.trials import random_feeds
from boxforge.graph_rewrite import Recognition
from boxforge.graph_rewrite.detector.nms.scenes import SceneMaker
from boxforge.graph_rewrite.detector.samples import Samples
from boxforge.preprocessing import Preprocessing
from boxforge.rules import NmsRules
from boxforge.verify.sides.side import Group

_SCENES, _EXTENT = 16, 640


class SceneFeeder:
    def __init__(self, found: Recognition, rules: NmsRules, constants: Tensors) -> None:
        self._feeds = {**found.feeds, **constants}
        self._found, self._threshold = found, rules.score_threshold
        self.names, self.batch = [f"scene {index}" for index in range(_SCENES)], 1
        self._is_direct = set(found.decoded.table.names) <= set(found.feeds)
        self.description = "generated crowded scenes" if self._is_direct else "random tensors"
        if isinstance(found.batch, int):
            self.batch = found.batch

    def item(self, index: int) -> np.ndarray:
        return np.array(index)

    def feeds(self, items: Sequence[np.ndarray]) -> Tensors:
        feeds, view = dict(self._feeds), self._found.decoded
        rngs = [np.random.default_rng(int(item)) for item in items]
        if not self._is_direct:  # Few values are high, as with scores.
            tables = {
                name: array for name, array in feeds.items() if array.ndim > 1 and not array.any()
            }
            return feeds | {
                name: (rngs[0].random(array.shape) ** 8).astype(array.dtype)
                for name, array in tables.items()
            }
        shape, scenes = view.table.read(feeds).shape[1:], []
        for rng in rngs:
            maker = SceneMaker(view.columns, shape, _EXTENT, rng)
            maker.lowest_score = self._threshold / 2
            scenes.append(maker.table(maker.crowded(30)))
        return feeds | view.table.write(np.stack(scenes), feeds)


@dataclass(frozen=True, kw_only=True)
class ListFeeder:
    """Whole feeds that are ready. Between two sets of saved results it needs none."""

    description: str
    names: Sequence[str] = ()
    keys: Sequence[str] = ()
    ready: Sequence[Tensors] = ()
    batch: int = 1

    def item(self, index: int) -> Tensors:
        return self.ready[index]

    def feeds(self, items: Sequence[Any]) -> Tensors:
        return items[0]


Feeder = ImageFeeder | SceneFeeder | ListFeeder


def random_feeder(model: onnx.ModelProto) -> ListFeeder:
    rng, usual = np.random.default_rng(0), next(Samples.choices(model)).usual()
    ready = {f"scale {scale}": random_feeds(usual, rng, scale) for scale in (0.1, 1.0, 10.0)}
    return ListFeeder(description="random inputs", names=[*ready], ready=[*ready.values()])


def keys_of(feeder: Feeder, indices: Sequence[int]) -> list[str]:
    if isinstance(feeder, ImageFeeder):
        return [feeder.samples[index].digest() for index in indices]
    keys = feeder.keys if isinstance(feeder, ListFeeder) else feeder.names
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
        if given.description:
            feeder.description += f"; {given.description}"
    if found.source_nms and (fed := found.source_nms.fed):
        feeder.description += f"; the rules set {', '.join(map(str, fed.values()))}"
    return feeder
