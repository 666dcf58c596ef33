"""An op's attributes as the plugin fields of TensorRT's Python bindings, and back."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from boxforge.errors import InputError, MissingCapabilityError
from boxforge.native.library import (
    FIRST_WORKSPACE_REVISION,
    WORKSPACE_FIELD,
    field_array,
)
from boxforge.ops.schema import Attribute, Op, Values

_FIELD_TYPES = {
    "int": "INT32",
    "float": "FLOAT32",
    "ints": "INT32",
    "floats": "FLOAT32",
    "choice": "CHAR",
}
_REVISION = Attribute(WORKSPACE_FIELD, "int", "", low=FIRST_WORKSPACE_REVISION, high=(1 << 31) - 1)


class Fields:
    """A collection, with the fields and buffers that it only points to."""

    def __init__(self, trt: Any, fields: Sequence[Any]) -> None:
        self._fields = fields
        self._vector = trt.PluginFieldCollection(fields)
        # 10.3 hands TensorRT the address of this very object, so it cannot be a converted list.
        self.collection = trt.PluginFieldCollection_(self._vector)


def advertised_fields(trt: Any, op: Op) -> Fields:
    fields = [trt.PluginField(attribute.name) for attribute in op.attributes]
    for field, attribute in zip(fields, op.attributes, strict=True):
        field.type, field.size = _field_type(trt, attribute), attribute.max_length
    return Fields(trt, fields)


def serialised_fields(trt: Any, op: Op, values: Values, workspace_revision: int) -> Fields:
    stored = {**values, WORKSPACE_FIELD: workspace_revision}
    fields = [
        trt.PluginField(
            attribute.name, field_array(stored[attribute.name]), _field_type(trt, attribute)
        )
        for attribute in (*op.attributes, _REVISION)
    ]
    return Fields(trt, fields)


def timing_cache_id(values: Values, workspace_revision: int) -> str:
    return hashlib.sha256(repr((values, workspace_revision)).encode()).hexdigest()[:16]


def read_fields(trt: Any, op: Op, collection: Any, phase: Any) -> tuple[dict[str, Any], int | None]:
    """The attributes, not yet checked, and the workspace's revision, which a new node lacks."""
    is_new = phase == trt.TensorRTPhase.BUILD
    values, revision = {}, None if is_new else FIRST_WORKSPACE_REVISION
    for field in collection or ():
        if field.name == WORKSPACE_FIELD:
            revision = _value(trt, _REVISION, field)
        else:
            values[field.name] = _value(trt, op.attribute(field.name), field)
    return values, revision


def _field_type(trt: Any, attribute: Attribute) -> Any:
    return getattr(trt.PluginFieldType, _FIELD_TYPES[attribute.kind])


def _value(trt: Any, attribute: Attribute, field: Any) -> Any:
    # The parser types a field after the node's attribute, whatever was advertised.
    if field.type != _field_type(trt, attribute) or field.size < 1:
        raise InputError(
            f"{attribute.name} must be {attribute.allowed()}, as {_FIELD_TYPES[attribute.kind]}, "
            f"not {field.size} of {field.type.name}"
        )
    data = field.data
    if attribute.kind == "choice":
        return data.tobytes().removesuffix(b"\0").decode(errors="replace")
    numbers = data.tolist()
    return numbers if attribute.kind in ("ints", "floats") or len(numbers) > 1 else numbers[0]


def check_bindings(trt: Any) -> None:
    """Under NumPy 2, `data` of older bindings (10.3 to at least 10.7) repeats the first element."""
    probe = trt.PluginField("probe", np.array([1, 2], np.int32), trt.PluginFieldType.INT32)
    if probe.data.tolist() != [1, 2]:
        raise MissingCapabilityError(
            f"the Python bindings of TensorRT {trt.__version__} misread a plugin's fields under "
            f'NumPy {np.__version__}: run `pip install "numpy<2"`, or upgrade TensorRT, or install '
            "its headers so that the C++ plugin is used"
        )
