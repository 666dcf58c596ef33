"""What a detector's tail does: how its head maps decode, and which boxes it keeps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class HeadCoding:
    """An anchor-free head that gives each side's distance as a distribution over `bins` cells."""

    box_kind: str
    strides: tuple[float, ...]
    bins: int
    cell_offset: float = 0.5
    angle_scale: float = 0.0
    angle_offset: float = 0.0

    @property
    def rotated(self) -> bool:
        return self.box_kind == "rotated"

    def describe(self) -> str:
        strides = "/".join(f"{stride:g}" for stride in self.strides)
        text = f"{self.box_kind} boxes, strides {strides}, {self.bins} DFL bins"
        if self.rotated:
            scale, offset = self.angle_scale / np.pi, self.angle_offset / np.pi
            text += f", angle = ({scale:.4g} sigmoid {offset:+.4g}) pi"
        return text


@dataclass(frozen=True)
class NmsRules:
    """Keep score > score_threshold; suppress overlap > iou_threshold."""

    score_threshold: float = 0.25
    iou_threshold: float = 0.7
    max_det: int = 300
    max_candidates: int = 30_000
    overlap: str = "iou"
    suppression: str = "greedy"
    class_agnostic: bool = False
    multi_label: bool = False
    #: Applied after suppression. 0 is no limit.
    max_per_class: int = 0

    def describe(self) -> str:
        parts = [f"{'every class with ' * self.multi_label}score > {self.score_threshold:g}"]
        if self.suppression == "none":
            parts.append("no suppression")
        else:
            scope = "across classes" if self.class_agnostic else "per class"
            parts.append(
                f"{self.suppression} suppression {scope} at {self.overlap} > {self.iou_threshold:g}"
            )
        each = f" ({self.max_per_class} of a class)" if self.max_per_class else ""
        parts.append(f"at most {self.max_det} detections{each}")
        parts[-1] += f" from {self.max_candidates} candidates"
        return ", ".join(parts)


@dataclass(frozen=True)
class ExportQuirks:
    """Where an exported NMS departs from the clean rules. Only the oracle imitates these."""

    #: ProbIoU's epsilon on determinants, in pixels to the fourth power.
    epsilon: float = 0.0
    #: Pixels by which each class is shifted along x and y, in place of comparing class ids.
    class_offset: float = 0.0
    #: The export's own candidate cap, or 0 where it has none.
    candidate_cap: int = 0


def shortest_float32(value: float) -> float:
    """The float32 nearest to `value` as people write it: 0.7, not 0.699999988079071."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))
