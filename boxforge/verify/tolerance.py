"""How far two detections may differ and still be the same. docs/verifying.md has the reasons."""

from __future__ import annotations

from dataclasses import dataclass, replace

from boxforge.calib.recall import LEAST_RECALL


@dataclass(frozen=True)
class Tolerance:
    #: A corner may move by `box_pixels` plus `box_share` of the box's longer side.
    box_pixels: float
    box_share: float
    score: float
    #: An overlap this close to the threshold may fall on either side.
    overlap: float
    #: Half of the matched detections must stay within these, which exposes a small, steady shift.
    median_box_pixels: float
    median_score: float
    #: The share of the detections that may be borderline. Two always may.
    borderline_share: float
    #: The share that may need `outlier_factor` times the tolerance. Where it is not 0, one may.
    outlier_share: float = 0
    outlier_factor: float = 1
    #: Where this is not 0, single differences are only counted. Each side must instead find this
    #: share of the other's confident detections.
    least_recall: float = 0

    def for_outliers(self) -> Tolerance:
        names = ("box_pixels", "box_share", "score", "overlap")
        return replace(self, **{name: getattr(self, name) * self.outlier_factor for name in names})


TOLERANCES = {
    "fp32": Tolerance(
        box_pixels=0.01,
        box_share=0,
        score=1e-4,
        overlap=2e-3,
        median_box_pixels=0.01,
        median_score=1e-4,
        borderline_share=0.02,
    ),
    "fp16": Tolerance(
        box_pixels=1,
        box_share=0.02,
        score=0.02,
        overlap=0.03,
        median_box_pixels=0.25,
        median_score=0.005,
        borderline_share=0.1,
        outlier_share=0.01,
        outlier_factor=5,
    ),
    "int8": Tolerance(
        box_pixels=2,
        box_share=0.1,
        score=0.25,
        overlap=0.1,
        median_box_pixels=4,
        median_score=0.05,
        borderline_share=1,
        least_recall=LEAST_RECALL,
    ),
}
