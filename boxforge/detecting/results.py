"""One image's detections in its own pixels, and the limits that may have cut them short."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from boxforge.arrays import rotated_iou
from boxforge.boxes import corners
from boxforge.rules import NmsRules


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


@dataclass
class _Images:
    count: int = 0
    first: str = ""

    def add(self, name: str) -> None:
        self.count, self.first = self.count + 1, self.first or name


@dataclass
class FilledLimits:
    rules: NmsRules
    #: An engine's limits rise only when it is converted again.
    is_built_in: bool
    _full: _Images = field(default_factory=_Images)
    _overflowed: _Images = field(default_factory=_Images)

    def add(self, found: ImageDetections) -> None:
        if found.full:
            self._full.add(found.name)
        if found.overflowed:
            self._overflowed.add(found.name)

    def warnings(self) -> list[str]:
        how = "convert with a higher" if self.is_built_in else "raise"
        cap = f"had more candidates than the cap of {self.rules.max_candidates}"
        return [
            f"{images.count} of the images {what}, such as {images.first}, so objects may be "
            f"missing: {how} {flag}"
            for images, what, flag in [
                (self._overflowed, cap, "--max-candidates"),
                (self._full, f"filled the limit of {self.rules.max_det} detections", "--max-det"),
            ]
            if images.count
        ]
