"""One image's labelled objects."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Truth:
    """Upright boxes [N, 4] or polygons [N, V, 2] in the image's pixels, in the model's classes."""

    boxes: np.ndarray
    classes: np.ndarray
    #: What decides small, medium and large. Without it, the area of the shape that is compared.
    areas: np.ndarray | None = None
    #: A crowd need not be found, and excuses any number of detections inside it.
    crowd: np.ndarray | None = None
    #: A difficult object need not be found, and finding it is no mistake.
    difficult: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.classes)
