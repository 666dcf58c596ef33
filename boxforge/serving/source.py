"""What the exports need to know of a folder that `convert` or `build` left."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from boxforge.artifact.manifest import (
    damage_named,
    describe_failure,
    has_its_model,
    is_as_recorded,
    read_manifest,
)
from boxforge.artifact.model import Record, checked_units
from boxforge.errors import InputError
from boxforge.models import element_type, read_model
from boxforge.native.plugin import PLUGIN_FILE
from boxforge.preprocessing import Preprocessing

ENGINE_FILE = "model.engine"
#: The outputs that every converted detector has, unless it keeps the original's.
DETECTION_TYPES = {
    "num_dets": "int32",
    "det_boxes": "float32",
    "det_scores": "float32",
    "det_classes": "int32",
}
_OWN_TYPES = DETECTION_TYPES | {
    "det_indices": "int32",
    "num_overflow": "int32",
    "det_extras": "float32",
}


@dataclass(frozen=True)
class Axis:
    """The lengths that the engine takes."""

    least: int
    usual: int
    most: int


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    declared: tuple[int | str | None, ...]
    #: None where neither the model nor the engine's profile bounds an axis.
    axes: tuple[Axis | None, ...]


@dataclass(frozen=True)
class Source:
    folder: Path
    #: The name and hash of the original model's file.
    original: str
    original_sha256: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    keeps_outputs: bool
    classes: tuple[str, ...]
    precision: str
    preprocessing: Preprocessing | None
    box_units: tuple[float, float] | None
    #: A standard TensorRT plan, never one of TensorRT-RTX.
    engine: Path | None
    version_compatible: bool
    #: Whether the host must load the C++ plugin, and that library if the folder has it.
    needs_plugin: bool
    plugin: Path | None
    warnings: tuple[str, ...] = ()

    @classmethod
    def at(cls, folder: Path, force: bool = False) -> Source:
        """Only `force` takes a folder that failed its checks."""
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder: give the one that `convert` wrote")
        manifest = read_manifest(folder)
        failure = describe_failure(folder, manifest)
        if not failure and (folder / "model.onnx").exists() and not has_its_model(folder, manifest):
            failure = f"{folder / 'model.onnx'} is not the model that manifest.json describes"
        if failure and not force:
            raise InputError(f"{failure}. Export one that passed, or give --force")
        with damage_named(folder):
            return replace(_source(folder, manifest), warnings=(failure,) if failure else ())

    def missing(self, engine: Path, plugin: Path) -> list[str]:
        """What an export still lacks, given where it keeps these two."""
        lines = [] if self.engine else [f"{engine}: {self._how_to_get_the_engine()}"]
        if self.needs_plugin and not (self.plugin or plugin.is_file()):
            command = shlex.join(["boxforge", "build-plugin", "-o", str(plugin.absolute())])
            how = f"C++ hosts need it. Make it where the server's TensorRT headers are: {command}"
            lines.append(f"{plugin}: {how if self.engine else 'It is built with the engine.'}")
        return lines

    def _how_to_get_the_engine(self) -> str:
        command = shlex.join(["boxforge", "build", str(self.folder)])
        if (self.folder / "model.plugin.onnx").is_file():
            return (
                f"The bundle is not built. On the target machine, run `{command}` and export "
                f"again, or run its build.sh and copy {ENGINE_FILE} and the plugin into place."
            )
        has_rtx = (self.folder / "model.rtx.engine").exists()
        return (
            "model.rtx.engine does not load in standard TensorRT. " if has_rtx else ""
        ) + f"On the server, run `{command} --target local --images FOLDER`, and export again."


def _source(folder: Path, manifest: Mapping[str, Any]) -> Source:
    built = manifest["engine"]
    types = _OWN_TYPES | dict.fromkeys(manifest["inputs"], "float32")
    keeps_outputs = "num_dets" not in manifest["outputs"]
    # Early manifests lack the types, and none says whose outputs these are.
    if has_its_model(folder, manifest):
        model = read_model(folder / "model.onnx")
        tensors = *model.graph.input, *model.graph.output
        types |= {one.name: element_type(one).name for one in tensors}
        keeps_outputs = Record.of(model).keep_outputs
    types |= (manifest.get("input_types") or {}) | (manifest.get("output_types") or {})
    for name in manifest["outputs"]:
        if name not in types:
            raise InputError(f"the type of the output {name!r} is not recorded: convert again")

    engine = _checked(folder / ENGINE_FILE, manifest) if built["file"] == ENGINE_FILE else None
    version_compatible = bool(built.get("version_compatible"))
    # An engine that is yet to be built will hold the plugin if it can.
    holds_plugin = bool(built["plugin_file"]) or not engine
    embedded = version_compatible and built.get("adapter") != "python"
    needs_plugin = holds_plugin and not embedded
    spec, profile = manifest.get("preprocessing_spec"), _profile(manifest)
    if not (manifest["inputs"] and manifest["outputs"] and isinstance(manifest["classes"], list)):
        raise ValueError
    return Source(
        folder,
        str(manifest["source"]["file"]),
        str(manifest["source"]["sha256"]),
        tuple(_tensor(n, types[n], s, profile.get(n)) for n, s in manifest["inputs"].items()),
        tuple(_tensor(n, types[n], s, None) for n, s in manifest["outputs"].items()),
        keeps_outputs,
        tuple(map(str, manifest["classes"])),
        manifest["precision"],
        Preprocessing.from_dict(spec) if spec else None,
        checked_units(manifest.get("box_units")),
        engine,
        version_compatible,
        needs_plugin,
        _checked(folder / PLUGIN_FILE, manifest) if needs_plugin else None,
    )


def _checked(path: Path, manifest: Mapping[str, Any]) -> Path | None:
    if not path.is_file():
        return None
    if path.name in manifest["files"] and not is_as_recorded(path.parent, path.name, manifest):
        raise InputError(f"{path} is not the file that manifest.json describes: build it again")
    return path


def _profile(manifest: Mapping[str, Any]) -> Mapping[str, Any]:
    """Early manifests have only the one shape of the largest input."""
    if profile := manifest["engine"].get("profile"):
        return profile
    shape = manifest["engine"].get("input_shape") or []
    fitting = [
        name
        for name, declared in manifest["inputs"].items()
        if len(declared) == len(shape)
        and all(a == b for a, b in zip(declared, shape, strict=True) if isinstance(a, int))
    ]
    return {fitting[0]: dict.fromkeys(("min", "opt", "max"), shape)} if len(fitting) == 1 else {}


def _tensor(name: str, dtype: Any, declared: Any, profile: Any) -> Tensor:
    if not isinstance(declared, list):
        raise ValueError
    axes = [Axis(one, one, one) if isinstance(one, int) else None for one in declared]
    if profile:
        lengths = zip(declared, profile["min"], profile["opt"], profile["max"], strict=True)
        axes = [Axis(*map(int, one[1:])) for one in lengths]
    if any(axis and not 0 < axis.least <= axis.usual <= axis.most < 2**31 for axis in axes):
        raise ValueError
    return Tensor(name, str(dtype), tuple(declared), tuple(axes))
