"""Triton's config.pbtxt for an engine."""

from __future__ import annotations

import json
from collections.abc import Sequence

from boxforge.artifact.model import DETECTION_OUTPUTS
from boxforge.errors import InputError
from boxforge.preprocessing import check_integer
from boxforge.serving.source import ServedFolder, ServedTensor

_TYPES = {
    "float32": "TYPE_FP32",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "int8": "TYPE_INT8",
    "uint8": "TYPE_UINT8",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "bool": "TYPE_BOOL",
}


def batch_limit(source: ServedFolder) -> tuple[int, str | None]:
    """The most images that Triton may join into a batch, or 0 and why it may join none.

    It joins every input and splits every output along the first axis, at any length from 1 up.
    """
    image = max(source.inputs, key=lambda tensor: len(tensor.axes))
    batch = image.axes[0] if image.axes else None
    if not batch:
        return 0, "the engine's range of batch sizes is not recorded"
    if batch.least == batch.most:
        return 0, f"the engine takes only a batch of {batch.most}"
    if batch.least > 1:
        return 0, f"the engine takes no batch below {batch.least}"
    for tensor in source.inputs:
        if tensor.axes[:1] != (batch,):
            return 0, f"the input {tensor.name!r} has no batch axis"
    # Exporters also give the batch's name to a flat list of all images' detections.
    is_flat = source.keeps_outputs and all(len(tensor.axes) < 3 for tensor in source.outputs)
    for tensor in source.outputs:
        is_ours = tensor.name in DETECTION_OUTPUTS and not source.keeps_outputs
        symbol = tensor.declared[0] if tensor.declared else None
        if is_flat or not (is_ours or (isinstance(symbol, str) and symbol == image.declared[0])):
            return 0, f"the output {tensor.name!r} is not known to have a batch axis"
    return batch.most, None


def config_text(
    source: ServedFolder,
    name: str,
    max_batch_size: int,
    queue_delay_us: int,
    instances: int,
    gpus: Sequence[int],
) -> str:
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"']
    lines.append(f"max_batch_size: {max_batch_size}")
    for kind, tensors in (("input", source.inputs), ("output", source.outputs)):
        for tensor in tensors:
            lines += _block(kind, _tensor_fields(tensor, batched=max_batch_size > 0))
    if max_batch_size > 1:
        lines += _block("dynamic_batching", [f"max_queue_delay_microseconds: {queue_delay_us}"])
    group = ["kind: KIND_GPU", f"count: {check_integer('instances', instances, 1, 1024)}"]
    ids = sorted({check_integer("a GPU's id", gpu, 0, 1023) for gpu in gpus})
    lines += _block("instance_group", group + ([f"gpus: {ids}"] if ids else []))
    # Not label_filename: Triton would look a name up by a row's position, not by its class id.
    for_clients = {
        "classes": source.classes,
        "preprocessing": source.preprocessing and source.preprocessing.to_dict(),
        "box_units": source.box_units,
    }
    for key, value in for_clients.items():
        if value:
            entry = [f'key: "{key}"', f"value {{ string_value: {_quoted(json.dumps(value))} }}"]
            lines += _block("parameters", entry)
    return "\n".join(lines) + "\n"


def _tensor_fields(tensor: ServedTensor, batched: bool) -> list[str]:
    if tensor.dtype not in _TYPES:
        raise InputError(
            f"Triton's TensorRT backend takes no {tensor.dtype}, as {tensor.name!r} is"
        )
    if not tensor.axes:
        raise InputError(f"Triton cannot serve {tensor.name!r}, as it is a scalar")
    axes = tensor.axes[1:] if batched else tensor.axes
    dims = [axis.most if axis and axis.least == axis.most else -1 for axis in axes]
    fields = [f"name: {_quoted(tensor.name)}", f"data_type: {_TYPES[tensor.dtype]}"]
    # Triton refuses empty dims, so one number for each image travels as [batch, 1].
    return fields + ([f"dims: {dims}"] if dims else ["dims: [1]", "reshape { shape: [] }"])


def _block(name: str, fields: Sequence[str]) -> list[str]:
    return [f"{name} {{", *(f"  {line}" for line in fields), "}"]


def _quoted(text: str) -> str:
    """A string of protobuf's text format, in ASCII."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').encode(errors="replace")
    return '"' + "".join(chr(c) if 32 <= c < 127 else f"\\{c:03o}" for c in escaped) + '"'
