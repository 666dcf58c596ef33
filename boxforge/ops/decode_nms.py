"""The decode + NMS op: its declaration and its oracle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from boxforge.detections import Decoded
from boxforge.ops import nms_common as common
from boxforge.ops.bodies.decode_nms import decode_nms_body
from boxforge.ops.schema import Attribute, Multiple, Op, Symbol, Tensor, Values
from boxforge.oracle.decode import Logits, decode
from boxforge.rules import HeadCoding, NmsRules


def to_attributes(coding: HeadCoding, rules: NmsRules) -> dict[str, Any]:
    return DECODE_NMS.check_attributes(asdict(coding) | asdict(rules))


def _reference(values: Values, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    coding = HeadCoding(**{field.name: values[field.name] for field in fields(HeadCoding)})
    maps = [one for one in inputs if one.ndim == 4]

    def read_image(image: int) -> tuple[Decoded, np.ndarray]:
        logits = Logits.from_maps(maps, coding, image)
        return decode(logits, coding), logits.classes

    return common.reference_detections(DECODE_NMS, values, inputs, read_image)


_GRID = Symbol("H", per_entry=True), Symbol("W", per_entry=True)

# fmt: off
DECODE_NMS = Op(
    name="BoxforgeDecodeNMS",
    version=1,
    doc="Turns the raw maps of an anchor-free DFL head into detections, in input pixels.",
    attributes=(
        common.BOX_KIND,
        Attribute("strides", "floats", "Pixels per cell, one for each level.",
                  low=0.0625, high=4096, max_length=8),
        Attribute("bins", "int", "Length of each side's distance distribution.",
                  16, low=2, high=256),
        Attribute("cell_offset", "float", "Where the anchor lies within its cell.",
                  0.5, low=-1, high=1),
        Attribute("angle_scale", "float", "angle = sigmoid(logit) x angle_scale + angle_offset.",
                  0.0, low=-100, high=100),
        Attribute("angle_offset", "float", "In radians.", 0.0, low=-100, high=100),
        *common.rule_attributes(lowest_score=0, highest_score=1),
    ),
    inputs=(
        Tensor("box_logits", "map", (common.BATCH, Multiple("bins", 4), *_GRID),
               "Distributions of the left, top, right and bottom distances.", each="strides"),
        Tensor("class_logits", "map", (common.BATCH, common.CLASSES, *_GRID),
               "score = sigmoid(logit).", each="strides"),
        Tensor("angle_logits", "map", (common.BATCH, 1, *_GRID),
               "See `angle_scale`.", each="strides", when=("box_kind", "rotated")),
        *common.THRESHOLD_INPUTS,
    ),
    outputs=common.DETECTIONS,
    reference=_reference,
    body=decode_nms_body,
)
# fmt: on
