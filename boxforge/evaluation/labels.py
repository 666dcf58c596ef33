"""What every format of labels gives: for each image, its objects."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from boxforge.errors import InputError
from boxforge.evaluation.pairing import absolute


@dataclass(frozen=True)
class Truth:
    """Upright boxes [N, 4] or polygons [N, V, 2] in the image's pixels, in the model's classes."""

    boxes: np.ndarray
    classes: np.ndarray
    #: What decides small, medium and large. Without it, the area of the shape that is compared.
    areas: np.ndarray | None = None
    #: A crowd need not be found, and any number of detections inside it are ignored.
    crowd: np.ndarray | None = None
    #: A difficult object need not be found, and finding it is no mistake.
    difficult: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.classes)


@dataclass(kw_only=True)
class Labels(ABC):
    place: Path
    format: str
    #: By the model's class numbers: its own names, or else those of the labels.
    names: dict[int, str]
    #: How the labels' classes became the model's.
    class_rule: str
    images: Collection[Path]
    #: The images that have a file or an entry, even an empty one.
    labelled_images: int
    objects: int

    def truth(self, image: Path, size: tuple[int, int]) -> Truth:
        """`size` is the image's width and height as it is displayed."""
        if absolute(image) not in self.images:
            raise InputError(f"{image} is not among the images that the labels were read for")
        return self._truth(absolute(image), size)

    def describe(self) -> str:
        objects = "1 object" if self.objects == 1 else f"{self.objects} objects"
        images = f"{self.labelled_images} of {len(self.images)} images"
        return f"{self.format} in {self.place}: {objects} for {images}, classes {self.class_rule}"

    @abstractmethod
    def _truth(self, image: Path, size: tuple[int, int]) -> Truth: ...


def no_match(place: Path, images: Sequence[Path], example: object) -> InputError:
    has = f"it has {example}" if example else "it holds no labels"
    return InputError(f"the labels in {place} match none of the images, such as {images[0]}: {has}")
