"""How to read boxes and scores out of an original model's own tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from boxforge.detections import Decoded, Detections
from boxforge.oracle.boxes import as_rotated

#: A box column's name, or a class's index for its score.
Quantity = str | int

CORNER_FORM = ("x1", "y1", "x2", "y2")
CENTRE_FORM = ("cx", "cy", "w", "h")
ROTATED_FORM = (*CENTRE_FORM, "angle")


def box_forms(rotated: bool) -> list[tuple[str, ...]]:
    return [ROTATED_FORM] if rotated else [CORNER_FORM, CENTRE_FORM]


def box_columns(boxes: np.ndarray) -> dict[str, np.ndarray]:
    """Every column that a model may describe these boxes with."""
    if boxes.shape[1] == 5:
        return dict(zip(ROTATED_FORM, boxes.T, strict=True))
    both = [*boxes.T, *as_rotated(boxes).T[:4]]
    return dict(zip(CORNER_FORM + CENTRE_FORM, both, strict=True))


def _boxes(form: tuple[str, ...], columns: list[np.ndarray]) -> np.ndarray:
    boxes = np.stack(columns, axis=1).astype(np.float64)
    if form != CENTRE_FORM:
        return boxes
    return np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


@dataclass(frozen=True)
class AnchorRows:
    """Lays the decoded tensors out as one matrix, with a column for each anchor."""

    #: Each tensor's name and its anchor axis.
    axes: Mapping[str, int]
    anchors: int

    def matrix(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([rows[:, : self.anchors] for rows in self.parts(tensors).values()])

    def parts(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: np.moveaxis(tensors[name], axis, -1).reshape(-1, tensors[name].shape[axis])
            for name, axis in self.axes.items()
        }


@dataclass(frozen=True)
class DecodedView:
    """The boxes and scores of every anchor, before NMS."""

    rows: AnchorRows
    #: Each row's image and quantity, or None for padding.
    meanings: tuple[tuple[int, Quantity] | None, ...]
    form: tuple[str, ...]
    class_count: int

    def read(self, tensors: Mapping[str, np.ndarray], image: int) -> Decoded:
        by_meaning = dict(zip(self.meanings, self.rows.matrix(tensors), strict=True))
        scores = np.stack([by_meaning[image, label] for label in range(self.class_count)], axis=1)
        return Decoded(_boxes(self.form, [by_meaning[image, name] for name in self.form]), scores)


@dataclass(frozen=True)
class DetectionView:
    """The final detections of a model that has its own NMS."""

    #: The outputs with a row for each detection, and whether each has a batch axis.
    tables: Mapping[str, bool]
    #: The column of each box value, "score" and "class", with the tables side by side.
    columns: Mapping[str, int]
    form: tuple[str, ...]
    count_output: str | None

    def read(self, outputs: Mapping[str, np.ndarray], image: int) -> Detections:
        table = side_by_side(self.tables, outputs, image)
        if self.count_output:
            table = table[: int(outputs[self.count_output].reshape(-1)[image])]
        table = table[table[:, self.columns["score"]] > 0]
        table = table[np.argsort(-table[:, self.columns["score"]], kind="stable")]
        column = {name: table[:, index] for name, index in self.columns.items()}
        classes = column.get("class", np.zeros(len(table))).astype(int)
        boxes = _boxes(self.form, [column[name] for name in self.form])
        return Detections(boxes, column["score"], classes)


def side_by_side(
    tables: Mapping[str, bool], outputs: Mapping[str, np.ndarray], image: int
) -> np.ndarray:
    parts = [outputs[name][image] if batched else outputs[name] for name, batched in tables.items()]
    flat = [part.reshape(len(part), int(np.prod(part.shape[1:]))) for part in parts]
    return np.concatenate(flat, axis=1).astype(np.float64)
