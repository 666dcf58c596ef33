"""A calibration as it is stored. docs/precision.md describes the format."""

from __future__ import annotations

import hashlib
import json
import math
import re
import struct
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import onnx

from boxforge import __version__
from boxforge.calib.budget.search import Search
from boxforge.calib.fp16.ranges import LARGEST_HALF
from boxforge.calib.int8.histogram import LEVELS
from boxforge.errors import MALFORMED, InputError
from boxforge.files.text_encoding import encoding_of
from boxforge.graph.io.weights import values_of

CALIBRATION_FILE = "calibration.json"
CALIBRATION_FORMAT = 1
#: The method of ranges that came from TensorRT's own calibrators.
CLASSIC = "tensorrt"
_LARGEST_FILE = 1 << 28
_NOT_FINITE = 1e300  # JSON has no infinity.


@dataclass(frozen=True)
class Calibration:
    #: By method, then by tensor: the magnitude that 127 stands for.
    ranges: Mapping[str, Mapping[str, float]]
    #: The largest magnitude of every tensor.
    peaks: Mapping[str, float] = field(default_factory=dict)
    #: What it is valid for. TensorRT's classic cache records none of these.
    model: str | None = None
    preprocessing: Mapping[str, Any] | None = None
    images: tuple[str, ...] = ()
    #: Images that were given, but kept back to judge the result.
    held_out: tuple[str, ...] = ()
    percentile: float | None = None
    #: The FP32 model's, on the images. None for a model that is no detector.
    detections: int | None = None
    search: Search | None = None
    #: Why the search's result is not known to hold its budget, for a run with no images to judge.
    failures: tuple[str, ...] = ()

    def to_bytes(self) -> bytes:
        peaks = {name: min(peak, _NOT_FINITE) for name, peak in self.peaks.items()}
        content = {"format": CALIBRATION_FORMAT, "boxforge": __version__, **asdict(self)}
        return (json.dumps(content | {"peaks": peaks}, indent=1) + "\n").encode()

    def why_stale(
        self, model: str, preprocessing: Mapping[str, Any] | None, images: Collection[str] | None
    ) -> str | None:
        if self.model is None:
            return None
        if self.model != model:
            return "it was made for another model, or for other weights"
        then, now = (
            json.loads(json.dumps(one or {})) for one in (self.preprocessing, preprocessing)
        )
        changes = [
            f"{key} was {then.get(key, 'not set')} and is now {now.get(key, 'not set')}"
            for key in sorted({*then, *now})
            if then.get(key) != now.get(key)
        ]
        if changes:
            return f"it was made with another preprocessing: {'; '.join(changes)}"
        known = {*self.images, *self.held_out}
        if images is not None and set(images) not in (known, set(self.images)):
            new, gone = len(set(images) - known), len(set(self.images).difference(images))
            return f"it was made from other images: {new} are new or changed, and {gone} are gone"
        return None


def model_key(model: onnx.ModelProto) -> str:
    """Its nodes and weights, wherever they are stored and whatever its metadata says."""
    digest = hashlib.sha256()
    for part in (*model.graph.node, *model.functions):
        digest.update(part.SerializeToString(deterministic=True))
    for tensor in model.graph.initializer:
        values = values_of(tensor)
        digest.update(repr((tensor.name, tensor.data_type, values.shape)).encode())
        digest.update(values.tobytes())
    return digest.hexdigest()


def read_calibration(path: Path) -> Calibration:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is too large to be a calibration cache")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the calibration {path}: {error.strerror}") from None
    text = content.decode(encoding_of(content), "replace").strip("\0").strip()
    if text.startswith("TRT-"):
        return _read_classic(path, text)
    try:
        stored = json.loads(text)
        if stored["format"] > CALIBRATION_FORMAT:
            raise InputError(f"{path} has format {stored['format']}: it needs a newer boxforge")
        return _from_json(stored)
    except InputError:
        raise
    except MALFORMED:
        raise InputError(
            f"{path} is damaged, or is neither boxforge's calibration cache nor TensorRT's"
        ) from None


def _from_json(stored: Mapping[str, Any]) -> Calibration:
    def magnitudes(table: Mapping[str, Any]) -> dict[str, float]:
        if not all(type(one) in (int, float) and one >= 0 for one in table.values()):
            raise ValueError
        return {name: float(one) if one < _NOT_FINITE else math.inf for name, one in table.items()}

    def optional(table: Mapping[str, Any], key: str, *kinds: type) -> Any:
        if table[key] is not None and type(table[key]) not in kinds:
            raise ValueError
        return table[key]

    def names(values: Any) -> tuple[str, ...]:
        if not (isinstance(values, list) and all(isinstance(one, str) for one in values)):
            raise ValueError
        return tuple(values)

    ranges = {method: magnitudes(table) for method, table in stored["ranges"].items()}
    search = None
    if chosen := stored["search"]:
        budget = optional(chosen, "max_drop", int, float)
        among = None if chosen.get("among") is None else names(chosen["among"])
        returned, effects = names(chosen["returned"]), magnitudes(chosen["effects"])
        search = Search(chosen["method"], budget, returned, effects, among)
    too_wide = any(one >= LARGEST_HALF for table in ranges.values() for one in table.values())
    if too_wide or not ranges or (search and search.method not in ranges):
        raise ValueError
    return Calibration(
        ranges,
        magnitudes(stored["peaks"]),
        names([stored["model"]])[0],
        optional(stored, "preprocessing", dict),
        names(stored["images"]),
        names(stored["held_out"]),
        optional(stored, "percentile", int, float),
        optional(stored, "detections", int),
        search,
        names(stored.get("failures", [])),
    )


def _read_classic(path: Path, text: str) -> Calibration:
    """A header, then lines of a tensor's name and the bits of its float32 scale, in hex."""
    ranges = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text)[1:], start=2):
        if not line.strip():
            continue
        if not (entry := re.fullmatch(r"(.+):\s*([0-9a-fA-F]{1,8})", line.strip())):
            raise InputError(f"{path}, line {number}: expected a tensor's name and a scale in hex")
        (scale,) = struct.unpack(">f", bytes.fromhex(entry[2].zfill(8)))
        if not scale >= 0:
            raise InputError(f"{path}, line {number}: the scale is {scale}")
        if scale * LEVELS < LARGEST_HALF:
            ranges[entry[1]] = scale * LEVELS
    return Calibration({CLASSIC: ranges})
