"""From image files to detections in their own pixels, a batch at a time."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from boxforge._util.spelling import checks_keywords
from boxforge.artifact.manifest import failure_behind
from boxforge.artifact.model import OVERRIDABLE, checked_overrides
from boxforge.detecting.class_names import names_of_classes
from boxforge.detecting.network import Arrays
from boxforge.detecting.on_cpu import CpuBackend
from boxforge.detecting.on_engine import EngineBackend
from boxforge.detecting.results import ImageDetections
from boxforge.detecting.sources import Places, named_images
from boxforge.detecting.units import pixel_by_size, scale_by_constants
from boxforge.detections import Detections
from boxforge.engine.stored import is_engine
from boxforge.errors import BoxforgeError, InputError
from boxforge.feeding import ImageFeeder, PreprocessingLike, Sample
from boxforge.files.writing import StrPath
from boxforge.images import displayed_size
from boxforge.models import ImageInput, sample_feeds
from boxforge.results import Section
from boxforge.rules import NmsRules


class Detector:
    """A converted model, an original export or an engine. The arguments are those of `detect`.

    Use it in a `with` block, which frees an engine's memory.
    """

    @checks_keywords(*OVERRIDABLE)
    def __init__(
        self,
        model: StrPath,
        *,
        head: StrPath | None = None,
        preprocessing: PreprocessingLike = None,
        names: StrPath | None = None,
        clip: bool = True,
        **rules: Any,
    ) -> None:
        self.path, self.clip, self._overrides = Path(model), clip, checked_overrides(rules)
        self._backend: CpuBackend | EngineBackend
        if not is_engine(self.path):
            self._backend = CpuBackend(self.path, head, preprocessing, self._overrides)
        elif head:
            raise InputError(f"--head cannot be used: {model} is an engine, and holds its decode")
        else:
            self._backend = EngineBackend(self.path, preprocessing, self._overrides)
        backend = self._backend
        #: That the model is from a folder which failed its checks, if so. It is logged too.
        self.warnings = list(filter(None, [failure_behind(self.path)]))
        for warning in self.warnings:
            logging.getLogger(__name__).warning("%s", warning)
        self.rules, self.rotated = backend.rules, backend.rotated
        self.preprocessing = backend.resolved.spec
        self._image = backend.resolved.image or ImageInput.of(backend.model)
        self._pixel: np.ndarray | None = None
        try:
            self.names = names_of_classes(backend.model, backend.class_count, names)
        except InputError:
            self.close()
            raise

    def __enter__(self) -> Detector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._backend.close()

    def stream(self, images: Places) -> Iterator[ImageDetections]:
        """The results for a folder, an image, or several of those, in order."""
        return self.run(named_images(images))

    def run(self, samples: Sequence[Sample]) -> Iterator[ImageDetections]:
        feeder = ImageFeeder(self._backend.model, samples, self.preprocessing)
        for first in range(0, len(samples), feeder.batch):
            batch = samples[first : first + feeder.batch]
            items = [feeder.item(first + image) for image in range(len(batch))]
            feeds = feeder.feeds(items + items[-1:] * (feeder.batch - len(items)))
            outputs = self._backend.run(feeds)
            for image, sample in enumerate(batch):
                yield self._placed(sample, feeds, outputs, image)

    def sections(self) -> list[Section]:
        backend, resolved = self._backend, self._backend.resolved
        used = {
            n: one for n, one in resolved.other_inputs.items() if n not in backend.unused_inputs
        }
        ignored = [
            f"{name} is not needed: the rules below apply, and boxes are in each image's pixels"
            for name in resolved.spec.inputs
            if name not in used
        ]
        yours = [f"with your {', '.join(self._overrides)}"] if self._overrides else []
        return [
            ("Model", [f"{self.path}, {backend.description}"]),
            ("Preprocess", [*replace(resolved, other_inputs=used).lines(), *ignored]),
            ("Assumed", backend.notes),
            ("Rules", [self.rules.describe(), *yours]),
        ]

    def _placed(
        self, sample: Sample, feeds: Arrays, outputs: Arrays, image: int
    ) -> ImageDetections:
        found = Detections.from_outputs(outputs, image)
        if len(found):
            if not 0 <= found.classes.min() <= found.classes.max() < len(self.names):
                raise BoxforgeError(f"{self.path} gave a class that is not among its own")
            if self._pixel is None:
                self._pixel = self._measured_pixel(found, feeds, image)
            found = found.scaled((1 / self._pixel).tolist())
        size = displayed_size(sample.path)
        boxes = self.preprocessing.place(size, *self._image.shape[2:]).to_image(found.boxes)
        if not self.rotated:  # The op keeps the ends of either diagonal.
            boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        result = ImageDetections(
            sample.path, sample.name, size, boxes, found.scores.copy(), found.classes.copy(),
            _has_overflowed(self.rules, found, outputs, image), _is_full(self.rules, found),
        )  # fmt: skip
        return result.clipped() if self.clip else result

    def _measured_pixel(self, found: Detections, feeds: Arrays, image: int) -> np.ndarray:
        """It waits for the first detections, since an engine shows nothing else."""
        backend = self._backend
        scale = scale_by_constants(
            lambda given: Detections.from_outputs(backend.run(given), image),
            feeds,
            sample_feeds(backend.model, self._image),
            (name for name in self.preprocessing.inputs if name not in backend.unused_inputs),
        )
        if backend.pixel is not None:
            return backend.pixel * scale
        return pixel_by_size(found.scaled((1 / scale).tolist()).boxes, self._image) * scale


def _has_overflowed(rules: NmsRules, found: Detections, outputs: Arrays, image: int) -> bool:
    # Without suppression, a full list has the best whatever the cap left out.
    is_harmless = rules.suppression == "none" and len(found) >= rules.max_det
    return not is_harmless and "num_overflow" in outputs and bool(outputs["num_overflow"][image, 0])


def _is_full(rules: NmsRules, found: Detections) -> bool:
    if len(found) < rules.max_det:
        return False
    # A top-k with no threshold fills every list, mostly with scores that nobody would keep.
    is_plain_top_k = rules.suppression == "none" and rules.score_threshold <= 0
    return not is_plain_top_k or bool(found.scores.min() > NmsRules.score_threshold)
