"""A converted model: its ops, and the record of how it was made."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import onnx

from boxforge import __version__
from boxforge._util.spelling import hint
from boxforge.errors import MALFORMED, InputError
from boxforge.graph_rewrite.detector.heads.spec import Spec, spec_from_dict
from boxforge.models import RECORD_KEY, metadata
from boxforge.ops import DECODE_NMS, DOMAIN, OPS, Op
from boxforge.ops.nms_common import THRESHOLD_INPUTS
from boxforge.ops.nodes import read_node
from boxforge.ops.user_nodes import CONVERTED_KEY
from boxforge.preprocessing import Preprocessing
from boxforge.rules import NmsRules

RECORD_FORMAT = 1
#: The rules that a user may set.
OVERRIDABLE = tuple(one.name for one in fields(NmsRules))


@dataclass(frozen=True)
class OpNode:
    op: Op
    node: onnx.NodeProto
    values: dict[str, Any]


def op_nodes(model: onnx.ModelProto) -> list[OpNode]:
    found = []
    for node in model.graph.node:
        if node.domain != DOMAIN:
            continue
        if node.op_type not in OPS:
            raise InputError(f"the model holds the op {node.op_type}: it needs a newer boxforge")
        found.append(OpNode(OPS[node.op_type], node, read_node(OPS[node.op_type], node)))
    return found


def is_converted(model: onnx.ModelProto) -> bool:
    return bool(op_nodes(model)) or CONVERTED_KEY in metadata(model)


@dataclass(frozen=True)
class Record:
    """The user's choices, apart from the op's attributes, so that `verify` can tell a fault."""

    overrides: Mapping[str, Any] = field(default_factory=dict)
    head_spec: Spec | None = None
    preprocessing: Preprocessing | None = None
    dequantised: bool = False
    keep_outputs: bool = False
    #: Where each key of `preprocessing` came from.
    preprocessing_origins: Mapping[str, str] = field(default_factory=dict)
    #: The AP that INT8 was allowed to cost: 1 if the budget was off.
    max_drop: float | None = None
    #: One pixel of the input along x and along y, in the units of the boxes. Early files lack it.
    box_units: tuple[float, float] | None = None
    #: Those of `overrides` that `convert` set, as the images filled our default.
    raised_limits: tuple[str, ...] = ()
    #: Why INT8's budget does not hold, or is not known to.
    failures: tuple[str, ...] = ()

    def write(self, model: onnx.ModelProto) -> None:
        record = {
            "format": RECORD_FORMAT,
            "version": __version__,
            "overrides": dict(self.overrides),
            "head_spec": self.head_spec.to_dict() if self.head_spec else None,
            "preprocessing": self.preprocessing.to_dict() if self.preprocessing else None,
            "dequantised": self.dequantised,
            "keep_outputs": self.keep_outputs,
            "preprocessing_origins": dict(self.preprocessing_origins),
            "max_drop": self.max_drop,
            "box_units": self.box_units,
            "raised_limits": self.raised_limits,
            "failures": self.failures,
        }
        onnx.helper.set_model_props(model, metadata(model) | {RECORD_KEY: json.dumps(record)})

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Record:
        text = metadata(model).get(RECORD_KEY)
        if text is None:
            return cls()
        try:
            record = json.loads(text)
            if record["format"] > RECORD_FORMAT:
                raise InputError(
                    f"the model has format {record['format']}: it needs a newer boxforge"
                )
            spec, preprocessing = record.get("head_spec"), record.get("preprocessing")
            return cls(
                checked_overrides(record["overrides"]),
                spec_from_dict(spec) if spec else None,
                Preprocessing.from_dict(preprocessing) if preprocessing else None,
                bool(record.get("dequantised")),
                bool(record.get("keep_outputs")),
                {key: str(one) for key, one in record.get("preprocessing_origins", {}).items()},
                None if record.get("max_drop") is None else float(record["max_drop"]),
                checked_units(record.get("box_units")),
                tuple(map(str, record.get("raised_limits", ()))),
                tuple(map(str, record.get("failures", ()))),
            )
        except InputError:
            raise
        except MALFORMED:
            raise InputError(f"the model's {RECORD_KEY!r} metadata is damaged") from None


def checked_units(units: Any) -> tuple[float, float] | None:
    """A stored `box_units`. Its caller names the file, if this raises one of MALFORMED."""
    if units is None:
        return None
    x, y = map(float, units)
    if not (0 < x < math.inf and 0 < y < math.inf):
        raise ValueError
    return x, y


def default_thresholds(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """The ops' attributes, for those of the model's inputs that replace them."""
    inputs = {one.name for one in model.graph.input}
    return {
        name: np.array([found.values[tensor.name]], np.float32)
        for found in op_nodes(model)
        if found.values.get("thresholds") == "inputs"
        for name, tensor in zip(found.node.input[-2:], THRESHOLD_INPUTS, strict=True)
        if name in inputs
    }


def checked_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    """The rules that were set, without those that are None."""
    if unknown := sorted(set(given) - set(OVERRIDABLE)):
        raise InputError(
            f"{unknown[0]} is not one of the rules {', '.join(OVERRIDABLE)}"
            + hint(unknown[0], OVERRIDABLE)
        )
    return {
        name: type(getattr(NmsRules, name))(DECODE_NMS.attribute(name).check(value))
        for name, value in given.items()
        if value is not None
    }
