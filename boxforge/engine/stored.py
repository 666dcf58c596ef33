"""An engine on disk, with what the folder around it says of it."""

from __future__ import annotations

import contextlib
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from boxforge.converted import Record, checked_overrides
from boxforge.engine import tensorrt_calls
from boxforge.engine.plan import RTX
from boxforge.errors import InputError, MissingCapabilityError
from boxforge.graph_rewrite.head_spec import spec_from_dict
from boxforge.models import read_model
from boxforge.native import toolchain
from boxforge.preprocessing import Preprocessing
from boxforge.rules import NmsRules

MANIFEST_FORMAT = 1


def is_engine(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"ftrt" or path.suffix.lower() in (".engine", ".plan", ".trt")
    return False


@dataclass(frozen=True)
class StoredEngine:
    path: Path
    #: The model that it was built from, or else one with only its inputs, outputs and metadata.
    model: onnx.ModelProto
    rules: NmsRules | None
    precision: str
    builder: str | None
    plugin: Path | None
    #: The one shape of its largest input that it takes.
    input_shape: tuple[int, ...] | None

    @classmethod
    def at(cls, path: Path) -> StoredEngine:
        file = path.with_name("manifest.json")
        if not file.is_file():
            raise InputError(f"{path} needs the manifest.json that `convert` wrote beside it")
        try:
            manifest = json.loads(file.read_text("utf-8-sig"))
            if manifest["format"] > MANIFEST_FORMAT:
                raise InputError(
                    f"{file} has format {manifest['format']}: it needs a newer boxforge"
                )
            engine, hashes = manifest["engine"], manifest["files"]
            if _sha256(path) != hashes.get(engine["file"]):
                raise InputError(f"{path} is not the engine that {file} describes")
            if manifest["precision"] not in ("fp32", "fp16", "int8"):
                raise ValueError
            source = path.with_name("model.onnx")
            has_source = source.is_file() and _sha256(source) == hashes["model.onnx"]
            return cls(
                path,
                read_model(source) if has_source else _interface(manifest),
                manifest["rules"] and NmsRules(**checked_overrides(manifest["rules"])),
                str(manifest["precision"]),
                engine["builder"],
                engine["plugin_file"] and path.with_name(engine["plugin_file"]),
                engine["input_shape"] and tuple(engine["input_shape"]),
            )
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{file} is damaged") from None

    def check_runs_here(self) -> None:
        problem = None
        if self.builder == RTX:
            problem = "boxforge builds TensorRT-RTX engines, but cannot run them"
        elif not toolchain.find_gpu():
            problem = "this machine has no GPU"
        elif not toolchain.is_installed("tensorrt"):
            problem = "TensorRT is not installed"
        if problem:
            raise MissingCapabilityError(f"cannot run {self.path}: {problem}. Give its model.onnx")
        if self.plugin and not self.plugin.is_file():
            raise InputError(f"{self.path} needs {self.plugin.name} beside it")

    def runner(self) -> Any:
        """A Polygraphy runner."""
        self.check_runs_here()
        return tensorrt_calls.open_runner(self.path, self.plugin)


def _interface(manifest: dict[str, Any]) -> onnx.ModelProto:
    model, types = onnx.ModelProto(), manifest.get("input_types", {})
    for name, shape in manifest["inputs"].items():
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype(types.get(name, "float32")))
        model.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in manifest["outputs"])
    helper.set_model_props(model, {"names": json.dumps(manifest["classes"])})
    spec, units = manifest.get("preprocessing_spec"), manifest.get("box_units")
    Record(
        manifest["overrides"],
        head_spec=(head := manifest.get("head_spec")) and spec_from_dict(head),
        dequantised=bool(manifest.get("dequantised")),
        max_drop=manifest.get("max_drop"),
        preprocessing=spec and Preprocessing.from_dict(spec),
        keep_outputs="num_dets" not in manifest["outputs"],
        box_units=units and (float(units[0]), float(units[1])),
    ).write(model)
    return model


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
