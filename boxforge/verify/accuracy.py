"""AP against labels, for the reference and for each side."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxforge.detections import Detections
from boxforge.errors import InputError
from boxforge.evaluation import Change, Labels, Scorer, Summary, paired_change, read_labels
from boxforge.feeding import Sample
from boxforge.files import StrPath
from boxforge.graph_rewrite import Recognition
from boxforge.models import class_names
from boxforge.preprocessing import Placement

_METRICS = {"ap": "AP50:95", "ap50": "AP50"}


def labels_for(
    place: StrPath, model: onnx.ModelProto, found: Recognition | None, samples: Sequence[Sample]
) -> Labels:
    if not (found and found.image):
        raise InputError("--labels cannot be used: the model does not detect objects in an image")
    if any(one.columns for one in samples):
        raise InputError("--labels needs images: ready tensors do not tell where the image lies")
    paths = [one.path for one in samples]
    labels = read_labels(Path(place), paths, class_names(model), found.class_count)
    if not labels.objects:
        raise InputError(f"the labels in {place} hold no object for these images")
    return labels


@dataclass(frozen=True)
class SideAccuracy:
    name: str
    summary: Summary
    #: From the reference, by metric.
    changes: dict[str, Change]


class Accuracy:
    def __init__(self, labels: Labels, found: Recognition) -> None:
        self.labels, columns = labels, found.decoded.columns
        self._scorers: dict[str, Scorer] = {}
        self._reference, self._rotated = Scorer(columns.rotated), columns.rotated
        self._stretch = np.ones(2)
        # Normalised boxes are compared in pixels of the longer side, along both axes.
        if columns.pixels_per_unit != 1 and found.image:
            self._stretch = np.array(found.image.shape[:1:-1]) / columns.pixels_per_unit

    def add(self, side: str | None, found: Detections, image: Path, placement: Placement) -> None:
        """`side` is None for the reference."""
        scorer = self._scorers.setdefault(side, Scorer(self._rotated)) if side else self._reference
        units = np.append(np.tile(self._stretch, 2), 1)[: found.boxes.shape[1]]
        placed = replace(found, boxes=placement.to_image(found.boxes * units))
        scorer.add(placed, self.labels.truth(image, placement.original))

    @functools.cached_property
    def reference(self) -> Summary:
        return self._reference.summary(self.labels.names)

    @functools.cached_property
    def sides(self) -> list[SideAccuracy]:
        """Those that ran to the end."""
        summaries = {name: one.summary(self.labels.names) for name, one in self._scorers.items()}
        metrics = [one for one in _METRICS if getattr(self.reference, one) is not None]
        sides: list[SideAccuracy] = []
        for name, summary in summaries.items():
            if sides and sides[-1].summary == summary:
                sides.append(replace(sides[-1], name=name))
            elif summary.images == self.reference.images:
                scorer = self._scorers[name]
                changes = {one: paired_change(self._reference, scorer, one) for one in metrics}
                sides.append(SideAccuracy(name, summary, changes))
        return sides

    def lines(self) -> list[str]:
        return [self.labels.describe()] + [
            f"{side.name}: {_METRICS[metric]} {change.before:.4f} to {change.after:.4f}, "
            f"{change.change:+.4f} (95% interval {change.low:+.4f} to {change.high:+.4f})"
            for side in self.sides
            for metric, change in side.changes.items()
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "labels": self.labels.describe(),
            "reference": self.reference.to_json(),
            "sides": [
                {
                    "name": side.name,
                    **side.summary.to_json(),
                    "changes": {metric: one.to_json() for metric, one in side.changes.items()},
                }
                for side in self.sides
            ],
        }
