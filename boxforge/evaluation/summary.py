"""The figures of a scored run. One is None where the labels hold nothing for it to find."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class ClassSummary:
    index: int
    name: str | None
    #: Without crowds and difficult objects.
    objects: int
    ap: float | None
    ap50: float | None
    ap75: float | None
    dota_ap50: float | None = None


@dataclass(frozen=True)
class Summary:
    #: AP50:95, as are `small`, `medium` and `large`.
    ap: float | None
    ap50: float | None
    ap75: float | None
    small: float | None
    medium: float | None
    large: float | None
    #: VOC07's 11 points at IoU 0.5, for rotated boxes only.
    dota_ap50: float | None
    per_class: tuple[ClassSummary, ...]
    images: int
    objects: int
    detections: int
    #: For each image and class. 0 is no limit.
    max_detections: int
    #: How many detections the limit left out.
    over_limit: int

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "per_class": [asdict(one) for one in self.per_class]}
