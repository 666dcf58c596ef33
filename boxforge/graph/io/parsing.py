"""From a file to a message, or to an error that says what the file is instead."""

from __future__ import annotations

import contextlib
import logging
import re
import stat
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from boxforge.errors import LFS_POINTER, InputError
from boxforge.files.commit import recover
from boxforge.graph.io import structure

#: Protobuf's limit on one message.
LARGEST_FILE = 2**31 - 1
#: The length of a JSON object, and then that object.
ULTRALYTICS_HEADER = rb'.{3}\0\{\s*"'
_EXPORT, _AGAIN = "export it to ONNX first", "download it again"
_LOOKALIKES = {
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch checkpoint: {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a pickle, such as an old PyTorch checkpoint: {_EXPORT}",
    rb'.{4}\0{4}\{\s*"': f"a safetensors file, which holds only weights: {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model: {_EXPORT}",
    rb".{4}TFL3": "a TensorFlow Lite model: convert it to ONNX first",
    rb".{4}ORTM": "in onnxruntime's own format: give the ONNX model that it was made from",
    rb"[fp]trt": "a TensorRT engine, not an ONNX model",
    ULTRALYTICS_HEADER: "a TensorRT engine with Ultralytics' header: give its ONNX model",
    rb"\x1f\x8b": "compressed with gzip: unpack it first",
    re.escape(LFS_POINTER): "a Git LFS pointer: run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": f"a web page, not a model: {_AGAIN}",
    rb'\s*\{\s*"': "JSON text, not an ONNX model",
}
_GRAPH, _NODE = onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.NODE_FIELD_NUMBER


def parse(path: Path) -> onnx.ModelProto:
    """Its external data is not read."""
    try:
        recover(path.parent)
    except InputError as error:  # Files are never mixed, so one that is there is whole.
        if not path.exists():
            raise
        logging.getLogger(__name__).warning("%s", error)
    content, model = _content(path), onnx.ModelProto()
    _check_node_count(path, memoryview(content))
    try:
        model.ParseFromString(content)
    except DecodeError as error:
        if re.search("depth|nesting", str(error), re.IGNORECASE):
            raise InputError(f"{path}: {structure.too_deep()}") from None
        model.Clear()
    if not model.graph.node or not model.opset_import:
        raise InputError(f"{path} is truncated or is not an ONNX model")
    return model


def _content(path: Path) -> bytes:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            inside = min(path.glob("*.onnx"), default=None, key=lambda entry: entry.stem != "model")
            hint = f": give a file, such as {inside}" if inside else ""
            raise InputError(f"{path} is a folder, not an ONNX file{hint}")
        if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
            raise InputError(f"{path} is a device, not an ONNX file")
        with path.open("rb") as file:
            start = file.peek()[:256]
            if not start:
                raise InputError(f"{path} is empty")
            for pattern, explanation in _LOOKALIKES.items():
                if re.match(pattern, start, re.DOTALL):
                    raise InputError(f"{path} is {explanation}")
            if status.st_size > LARGEST_FILE:
                raise InputError(
                    f"{path} is over 2 GB, which no ONNX file can be. A larger model has a small "
                    ".onnx file, with its weights beside it as external data"
                )
            return file.read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _check_node_count(path: Path, content: memoryview) -> None:
    """Ahead of the parser, for which a node of a few bytes takes hundreds."""
    count = 0
    with contextlib.suppress(IndexError):  # The parser judges a damaged file.
        for graph in _fields(content, _GRAPH):
            for _ in _fields(graph, _NODE):
                if (count := count + 1) > structure.MOST_NODES:
                    raise InputError(f"{path}: {structure.too_many_nodes()}")


def _fields(message: memoryview, number: int) -> Iterator[memoryview]:
    """The messages in one field. Those that this is used on hold only integers and messages."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        value, at = _varint(message, at)
        if tag < 8 or tag & 7 not in (0, 2):
            return
        if tag & 7:
            if tag >> 3 == number:
                yield message[at : at + value]
            at += value


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (message[start + index] & 0x7F) << 7 * index
        if message[start + index] < 0x80:
            break
    return value, start + index + 1
