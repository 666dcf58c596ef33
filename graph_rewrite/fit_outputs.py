"""Finds which output column of a model with NMS holds what."""

from __future__ import annotations

import numpy as np

from boxforge.detections import Detections
from boxforge.graph_rewrite.node_kinds import UnrecognisedError
from boxforge.graph_rewrite.tail import Arrays
from boxforge.graph_rewrite.views import DetectionView, box_columns, box_forms, side_by_side


def fit_outputs(
    outputs: Arrays, batch: int, planted: Detections, class_count: int
) -> DetectionView:
    """`outputs` come from `batch` images that each hold the few `planted` boxes, best first."""
    counts = [name for name, array in outputs.items() if array.size == batch]
    tables = {
        name: array.ndim > 1 and len(array) == batch
        for name, array in outputs.items()
        if name not in counts
    }
    lengths = {outputs[name].shape[int(batched)] for name, batched in tables.items()}
    if len(counts) > 1 or len(lengths) != 1 or (batch > 1 and not all(tables.values())):
        raise UnrecognisedError("its outputs are not lists of detections, one for each image")
    table = side_by_side(tables, outputs, 0)

    is_score = np.abs(table.max(axis=0, initial=0) - planted.scores[0]) < 1e-6
    if not is_score.any():
        raise UnrecognisedError("its outputs lack the score of the best box in a simple scene")
    scores = table[:, is_score.argmax()]
    table = table[scores > 0]
    sources = np.abs(scores[scores > 0, None] - planted.scores).argmin(axis=1)
    found = planted.take(sources)

    expected = {"score": found.scores, "class": found.classes, **box_columns(found.boxes)}
    columns: dict[str, int] = {}
    for index, column in enumerate(table.T):
        errors = {name: np.abs(column - values).max() for name, values in expected.items()}
        name = min(errors, key=errors.__getitem__)
        if not errors[name] < 0.01:
            raise UnrecognisedError(
                f"column {index} of its outputs is not a box value, score or class "
                f"(the nearest is {name}, off by {errors[name]:.3g})"
            )
        columns.setdefault(name, index)

    form = tuple(name for name in columns if name not in ("score", "class"))
    if form not in box_forms(planted.boxes.shape[1] == 5):
        raise UnrecognisedError(f"its outputs give the box values {', '.join(form) or 'nowhere'}")
    if "class" not in columns and class_count > 1:
        raise UnrecognisedError("its outputs do not give the class")
    return DetectionView(tables, columns, form, counts[0] if counts else None)
