"""A converted model: its op, and the record of how it was made."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import onnx

from boxforge import __version__
from boxforge.errors import InputError
from boxforge.models import metadata
from boxforge.ops import DECODE_NMS, DOMAIN, OPS, Op
from boxforge.ops.nms_common import THRESHOLD_INPUTS
from boxforge.ops.nodes import read_node
from boxforge.rules import NmsRules

RECORD_KEY = "boxforge"
RECORD_FORMAT = 1
#: The rules that a user may set.
OVERRIDABLE = tuple(field.name for field in fields(NmsRules))


@dataclass(frozen=True)
class OpNode:
    op: Op
    node: onnx.NodeProto
    values: dict[str, Any]

    def default_thresholds(self) -> dict[str, np.ndarray]:
        """The attributes' values, for the inputs that replace them, if the node has those."""
        if self.values.get("thresholds") != "inputs":
            return {}
        return {
            name: np.array([self.values[tensor.name]], np.float32)
            for name, tensor in zip(self.node.input[-2:], THRESHOLD_INPUTS, strict=True)
        }


def op_nodes(model: onnx.ModelProto) -> list[OpNode]:
    found = []
    for node in model.graph.node:
        if node.domain != DOMAIN:
            continue
        if node.op_type not in OPS:
            raise InputError(f"the model holds the op {node.op_type}: it needs a newer boxforge")
        found.append(OpNode(OPS[node.op_type], node, read_node(OPS[node.op_type], node)))
    return found


def write_record(model: onnx.ModelProto, overrides: Mapping[str, Any]) -> None:
    """Kept apart from the op's attributes, so that `verify` can tell a choice from a fault."""
    record = {"format": RECORD_FORMAT, "version": __version__, "overrides": dict(overrides)}
    onnx.helper.set_model_props(model, metadata(model) | {RECORD_KEY: json.dumps(record)})


def recorded_overrides(model: onnx.ModelProto) -> dict[str, Any]:
    text = metadata(model).get(RECORD_KEY)
    if text is None:
        return {}
    try:
        record = json.loads(text)
        if record["format"] > RECORD_FORMAT:
            raise InputError(f"the model has format {record['format']}: it needs a newer boxforge")
        return checked_overrides(record["overrides"])
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"the model's {RECORD_KEY!r} metadata is damaged") from None


def checked_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    """The rules that were set, without those that are None."""
    if unknown := sorted(set(given) - set(OVERRIDABLE)):
        raise InputError(f"{unknown[0]} is not one of the rules {', '.join(OVERRIDABLE)}")
    return {
        name: type(getattr(NmsRules, name))(DECODE_NMS.attribute(name).check(value))
        for name, value in given.items()
        if value is not None
    }
