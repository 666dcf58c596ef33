"""One image's detections, in the pixels of that image as it is displayed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from boxforge.arrays import rotated_iou
from boxforge.oracle.boxes import corners


@dataclass(frozen=True)
class ImageDetections:
    path: Path
    #: The path from the folder that was given.
    name: str
    #: Width and height, once EXIF has turned the image.
    size: tuple[int, int]
    #: Corners [N, 4], or rotated boxes [N, 5]. The best comes first.
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    #: Whether the cap on candidates left some out.
    overflowed: bool = False
    #: Whether it had `max_det` detections, before any were clipped away.
    full: bool = False

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def rotated(self) -> bool:
        return self.boxes.shape[1] == 5

    @property
    def polygons(self) -> np.ndarray:
        """[N, 4, 2], clockwise on the screen."""
        if self.rotated:
            return corners(self.boxes)
        return self.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]

    @property
    def bounds(self) -> np.ndarray:
        """Left, top, right and bottom, [N, 4]."""
        polygons = self.polygons
        return np.hstack([polygons.min(axis=1), polygons.max(axis=1)])

    def clipped(self) -> ImageDetections:
        """Without the boxes that cover none of the image, and with upright ones cut to it.

        A rotated box stays whole: cut, it would be no rectangle.
        """
        width, height = self.size
        if self.rotated:
            boxes = self.boxes
            inside = rotated_iou(boxes, [[width / 2, height / 2, width, height, 0]])[:, 0] > 0
        else:
            boxes = self.boxes.clip(0, [width, height] * 2)
            inside = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0
        return replace(
            self, boxes=boxes[inside], scores=self.scores[inside], classes=self.classes[inside]
        )
