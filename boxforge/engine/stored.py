"""An engine on disk, with what the folder around it says of it."""

from __future__ import annotations

import contextlib
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from boxforge.artifact.manifest import (
    MANIFEST_FILE,
    MANIFEST_FORMAT,
    damage_named,
    has_its_model,
    profile_in,
    read_manifest,
)
from boxforge.artifact.model import Record, checked_overrides, checked_units
from boxforge.artifact.profiles import Profile
from boxforge.engine import tensorrt_calls
from boxforge.engine.by_hand import SCRIPT
from boxforge.engine.plan import PYTHON, RTX, STANDARD
from boxforge.errors import InputError, MissingCapabilityError
from boxforge.files.writing import recover, sha256_of
from boxforge.graph.io.parsing import ULTRALYTICS_HEADER
from boxforge.graph_rewrite.detector.heads.spec import spec_from_dict
from boxforge.models import read_model
from boxforge.native import toolchain
from boxforge.native.plugin import PLUGIN_FILE
from boxforge.ops.registry import user_ops
from boxforge.preprocessing import Preprocessing
from boxforge.rules import NmsRules

__all__ = ["MANIFEST_FORMAT", "StoredEngine", "is_engine", "read_manifest"]


def is_engine(path: Path) -> bool:
    recover(path.parent)
    with contextlib.suppress(OSError), path.open("rb") as file:
        start, suffix = file.read(16), path.suffix.lower()
        if suffix == ".onnx" or re.match(ULTRALYTICS_HEADER, start, re.DOTALL):
            return False  # `read_model` says what is wrong with it.
        return start.startswith(b"ftrt") or suffix in (".engine", ".plan", ".trt")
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
    #: The shape of its largest input that it is tuned for. Without a profile it takes no other.
    input_shape: tuple[int, ...] | None
    profile: Profile = field(default_factory=dict)
    version_compatible: bool = False
    #: What built it, where the manifest tells.
    builder_version: str | None = None
    architecture: int | None = None
    #: The user's ops that only their declarations can register, since no C++ plugin holds them.
    needs_ops: tuple[str, ...] = ()

    @classmethod
    def at(cls, path: Path) -> StoredEngine:
        folder, file = path.parent, path.with_name(MANIFEST_FILE)
        recover(folder)
        if not file.is_file():
            raise InputError(f"{path} needs the manifest.json that `convert` wrote beside it")
        manifest = read_manifest(folder)
        with damage_named(folder):
            engine = manifest["engine"]
            if engine["file"] is None and SCRIPT in manifest["files"]:
                engine = engine | _as_built_by_hand(folder, profile_in(manifest))
            elif sha256_of(path) != manifest["files"].get(engine["file"]):
                raise InputError(f"{path} is not the engine that {file} describes")
            has_source = has_its_model(folder, manifest)
            named = re.search(r"\(sm_(\d+)\)$", engine.get("gpus") or "")
            return cls(
                path,
                read_model(folder / "model.onnx") if has_source else _interface(manifest),
                NmsRules(**checked_overrides(manifest["rules"])) if manifest["rules"] else None,
                str(manifest["precision"]),
                engine["builder"],
                engine["plugin_file"] and folder / engine["plugin_file"],
                engine["input_shape"] and tuple(engine["input_shape"]),
                profile_in(manifest),
                engine.get("version_compatible") is True,
                engine.get("builder_version") and str(engine["builder_version"]),
                int(named[1]) if named else None,
                tuple(manifest.get("user_ops", ())) if engine.get("adapter") == PYTHON else (),
            )

    def check_runs_here(self) -> None:
        gpu, problem = toolchain.find_gpu(), None
        if self.builder == RTX:
            problem = "boxforge builds TensorRT-RTX engines, but cannot run them"
        elif not gpu:
            problem = "this machine has no GPU"
        elif not toolchain.is_installed("tensorrt"):
            problem = "TensorRT is not installed"
        if problem or not gpu:
            raise MissingCapabilityError(f"cannot run {self.path}: {problem}. Give its model.onnx")
        if mismatch := self._other_gpu(gpu) or self._other_tensorrt():
            raise MissingCapabilityError(
                f"cannot run {self.path}: {mismatch}. Rebuild the engine and its plugin here: "
                f"boxforge build {shlex.quote(str(self.path.parent))} --target local"
                + " --images FOLDER"
                * (not self.path.with_name(SCRIPT).exists())
            )
        if self.plugin and not self.version_compatible and not self.plugin.is_file():
            raise InputError(f"{self.path} needs {self.plugin.name} beside it")
        if absent := [name for name in self.needs_ops if name not in user_ops()]:
            raise InputError(f"{self.path} holds your op {absent[0]}: give it with --ops")

    def runner(self) -> Any:
        """A Polygraphy runner."""
        self.check_runs_here()
        return tensorrt_calls.open_runner(self.path, self.plugin, self.version_compatible)

    def _other_gpu(self, gpu: toolchain.Gpu) -> str | None:
        if self.architecture in (None, gpu.architecture):
            return None
        return f"it is for sm_{self.architecture}, and this is {gpu.name} (sm_{gpu.architecture})"

    def _other_tensorrt(self) -> str | None:
        if not self.builder_version or not (version := toolchain.tensorrt_version()):
            return None
        built, here = (
            [int(part) for part in re.findall(r"\d+", one)[:3]]
            for one in (self.builder_version, version)
        )
        # Whether a later release still takes a version-compatible engine is for TensorRT to say.
        if built == here or (self.version_compatible and built < here):
            return None
        return f"TensorRT {self.builder_version} built it, and this machine has {version}"


def _as_built_by_hand(folder: Path, profile: Profile) -> dict[str, Any]:
    """A bundle's build.sh leaves the manifest as it was."""
    library = PLUGIN_FILE if (folder / PLUGIN_FILE).is_file() else None
    shape = max((one.opt for one in profile.values()), key=np.prod, default=None)
    return {"builder": STANDARD, "plugin_file": library, "input_shape": shape}


def _interface(manifest: dict[str, Any]) -> onnx.ModelProto:
    model, types = onnx.ModelProto(), manifest.get("input_types", {})
    for name, shape in manifest["inputs"].items():
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype(types.get(name, "float32")))
        model.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in manifest["outputs"])
    helper.set_model_props(model, {"names": repr(manifest["classes"])})
    spec, units = manifest.get("preprocessing_spec"), manifest.get("box_units")
    Record(
        manifest["overrides"],
        head_spec=(head := manifest.get("head_spec")) and spec_from_dict(head),
        dequantised=bool(manifest.get("dequantised")),
        max_drop=manifest.get("max_drop"),
        preprocessing=spec and Preprocessing.from_dict(spec),
        keep_outputs="num_dets" not in manifest["outputs"],
        box_units=checked_units(units),
    ).write(model)
    return model
