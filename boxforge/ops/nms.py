"""The NMS op: its declaration and its oracle."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from boxforge.detections import Decoded
from boxforge.ops import nms_common as common
from boxforge.ops.bodies.nms import nms_body
from boxforge.ops.schema import Attribute, Op, Symbol, Tensor, Values


def _reference(values: Values, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    boxes, scores = (array.astype(np.float64) for array in inputs[:2])
    return common.reference_detections(
        NMS, values, inputs, lambda image: (Decoded(boxes[image], scores[image]), None)
    )


_BOXES = common.BATCH, Symbol("N")

# fmt: off
NMS = Op(
    name="BoxforgeNMS",
    version=1,
    doc="Selects detections among decoded boxes and their scores.",
    attributes=(
        common.BOX_KIND,
        Attribute("box_sharing", "choice", "Whether each class has a box of its own.",
                  "shared", choices=("shared", "per_class")),
        *common.rule_attributes(lowest_score=-1e38, highest_score=1e38),
    ),
    inputs=(
        Tensor("boxes", "float", (*_BOXES, common.BOX_COLUMNS),
               "Corners may be those of either diagonal.", when=("box_sharing", "shared")),
        Tensor("boxes", "float", (*_BOXES, common.CLASSES, common.BOX_COLUMNS),
               "The same.", when=("box_sharing", "per_class")),
        Tensor("scores", "float", (*_BOXES, common.CLASSES), "On any scale."),
        *common.THRESHOLD_INPUTS,
    ),
    outputs=common.DETECTIONS,
    reference=_reference,
    body=nms_body,
)
# fmt: on
