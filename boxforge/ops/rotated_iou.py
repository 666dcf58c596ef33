"""The rotated IoU op and its gradient: their declarations and oracles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from boxforge.boxes import with_radians
from boxforge.errors import InputError
from boxforge.ops.bodies.rotated_iou import rotated_iou_body
from boxforge.ops.nms_common import BATCH, OVERLAP
from boxforge.ops.schema import Attribute, ByChoice, Op, Symbol, Tensor, Values
from boxforge.oracle.overlap import polygon_iou, prob_iou

#: Of the finite differences, as a share of a box's shorter side, and in radians.
_STEP = 1e-6


class PairLayout(NamedTuple):
    """How two arrays of boxes, with any leading axes, become the op's inputs and attributes."""

    a: tuple[int, int, int]
    b: tuple[int, int, int]
    result: tuple[int, ...]
    pairing: str
    angle: str

    @classmethod
    def of(cls, a: Sequence[int], b: Sequence[int], aligned: bool) -> PairLayout:
        """A single box may lack its row axis, which the result then lacks too."""
        a, b = tuple(a), tuple(b)
        problem = None
        if a[-1:] != b[-1:] or a[-1:] not in ((5,), (6,)):
            problem = "both must end in 5 columns (cx, cy, w, h, radians) or 6 (..., sin, cos)"
        elif aligned and a != b:
            problem = "aligned boxes must have the same shape"
        elif a[:-2] != b[:-2]:
            problem = "the axes before the last two must be the same"
        if problem:
            raise InputError(f"the boxes have shapes {list(a)} and {list(b)}: {problem}")
        columns, angle = a[-1], "radians" if a[-1] == 5 else "sin_cos"
        if aligned:
            rows = 1, math.prod(a[:-1]), columns
            return cls(rows, rows, a[:-1], "aligned", angle)
        first, second = ((math.prod(a[:-2]), math.prod(shape[-2:-1]), columns) for shape in (a, b))
        return cls(first, second, a[:-1] + b[-2:-1], "pairwise", angle)


def _reference(values: Values, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    a, b = map(with_radians, inputs[:2])
    if values["pairing"] == "pairwise":
        a, b = a[:, :, None], b[:, None]
    return [prob_iou(a, b) if values.get("overlap") == "probiou" else polygon_iou(a, b)]


def _gradient_reference(values: Values, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Central differences, which are the gradient wherever that exists."""
    *boxes, upstream = (array.astype(np.float64) for array in inputs)
    gradients = [np.zeros_like(array) for array in boxes]
    for side, own in enumerate(boxes):
        for column in range(own.shape[2]):
            step = np.zeros_like(own)
            step[..., column] = _STEP * (own[..., 2:4].min(axis=2) if column < 4 else 1)
            ahead, behind = (
                _reference(values, [*boxes[:side], moved, *boxes[side + 1 :]])[0]
                for moved in (own + step, own - step)
            )
            change = (ahead - behind) * upstream
            if values["pairing"] == "pairwise":
                change = change.sum(axis=2 - side)
            gradients[side][..., column] = change / (2 * step[..., column])
    return gradients


_A, _B, _COLUMNS = Symbol("N"), Symbol("M"), ByChoice("angle", (5, 6))
_PAIRWISE, _ALIGNED = ("pairing", "pairwise"), ("pairing", "aligned")

# fmt: off
_LAYOUT = (
    Attribute("pairing", "choice", "Every box of `a` with every box of `b`, or row with row.",
              "pairwise", choices=("pairwise", "aligned")),
    Attribute("angle", "choice", "One column, or a sine and a cosine of any common scale.",
              "radians", choices=("radians", "sin_cos")),
)
_BOXES = (
    Tensor("a", "float", (BATCH, _A, _COLUMNS), "cx, cy, w, h, then the angle."),
    Tensor("b", "float", (BATCH, _B, _COLUMNS), "The same.", when=_PAIRWISE),
    Tensor("b", "float", (BATCH, _A, _COLUMNS), "The same.", when=_ALIGNED),
)
_OVERLAPS = (
    Tensor("iou", "float32", (BATCH, _A, _B), "In [0, 1], and never NaN.", when=_PAIRWISE),
    Tensor("iou", "float32", (BATCH, _A), "The same.", when=_ALIGNED),
)
# fmt: on

ROTATED_IOU = Op(
    name="BoxforgeRotatedIoU",
    version=1,
    doc="The overlap of rotated boxes.",
    attributes=(*_LAYOUT, OVERLAP),
    inputs=_BOXES,
    outputs=_OVERLAPS,
    reference=_reference,
    body=rotated_iou_body,
)

ROTATED_IOU_GRADIENT = Op(
    name="BoxforgeRotatedIoUGradient",
    version=1,
    doc="The gradient of sum(upstream x exact IoU) by both lists of boxes.",
    attributes=_LAYOUT,
    inputs=(*_BOXES, *(replace(tensor, name="upstream", dtype="float") for tensor in _OVERLAPS)),
    outputs=tuple(replace(tensor, name=f"by_{tensor.name}", dtype="float32") for tensor in _BOXES),
    reference=_gradient_reference,
)
