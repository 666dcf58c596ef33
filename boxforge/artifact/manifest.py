"""Reads a folder's manifest.json. docs/outputs.md describes it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from boxforge.artifact.model import Record
from boxforge.artifact.profiles import Profile, ShapeRange
from boxforge.errors import MALFORMED, InputError
from boxforge.files.basics import real_path
from boxforge.files.writing import recover, sha256_of
from boxforge.graph.io.parsing import parse
from boxforge.graph.io.saving import data_name

MANIFEST_FILE, MANIFEST_FORMAT = "manifest.json", 1
_LONGEST_NAME, _LONGEST_PATH = 255, 2048


def read_manifest(folder: Path) -> dict[str, Any]:
    recover(folder)
    file = folder / MANIFEST_FILE
    if not file.is_file():
        raise InputError(f"{folder} is not a folder that `convert` wrote: it has no {file.name}")
    with damage_named(folder):
        manifest = json.loads(file.read_text("utf-8-sig"))
        if manifest["format"] > MANIFEST_FORMAT:
            raise InputError(f"{file} has format {manifest['format']}: it needs a newer boxforge")
        engine = manifest["engine"]
        names = [*manifest["files"].keys(), *filter(None, [engine["file"], engine["plugin_file"]])]
        if manifest["precision"] not in ("fp32", "fp16", "int8") or not all(map(_is_inside, names)):
            raise ValueError
        return manifest


@contextlib.contextmanager
def damage_named(folder: Path) -> Iterator[None]:
    """Around code that reads the manifest's entries."""
    try:
        yield
    except InputError:
        raise
    except MALFORMED:
        raise InputError(f"{folder / MANIFEST_FILE} is damaged") from None


def profile_in(manifest: Mapping[str, Any]) -> Profile:
    """Empty for a folder of the first release."""
    stored = manifest["engine"].get("profile", {})
    return {name: ShapeRange.from_dict(one) for name, one in stored.items()}


def is_as_recorded(folder: Path, name: str, manifest: Mapping[str, Any]) -> bool:
    path = folder / name
    return path.is_file() and sha256_of(path) == manifest["files"].get(name)


def has_its_model(folder: Path, manifest: Mapping[str, Any]) -> bool:
    """Whether model.onnx, and its data if it has any, are as they were converted."""
    data = {data_name("model.onnx")}.intersection(manifest["files"])
    return all(is_as_recorded(folder, name, manifest) for name in ("model.onnx", *data))


def describe_failure(folder: Path, manifest: Mapping[str, Any]) -> str | None:
    """None unless the manifest says that a check failed."""
    if manifest.get("passed") is not False:
        return None
    what = "the engine in" if manifest.get("model_passed") is True else "the conversion in"
    failures = manifest.get("failures")  # The first release did not record them.
    why = f" ({failures[0]})" if failures and isinstance(failures, list) else ""
    report = "engine-report.html" if "engine-report.html" in manifest["files"] else "report.html"
    return f"{what} {folder} failed its checks{why}: see {folder / report}"


def failure_behind(file: Path) -> str | None:
    """For a model that failed its budget, or a model or an engine from a folder that failed."""
    folder = real_path(file).parent if file.is_symlink() else file.parent
    with contextlib.suppress(InputError, OSError):
        manifest = read_manifest(folder)
        if failure := describe_failure(folder, manifest):
            # A bundle's build.sh records no engine.
            is_by_hand = file.name == "model.engine" and "build.sh" in manifest["files"]
            if is_by_hand or sha256_of(file) in manifest["files"].values():
                return failure
    with contextlib.suppress(InputError):
        if file.suffix != ".engine" and (failures := Record.of(parse(file)).failures):
            return f"{file} failed its checks ({failures[0]})"
    return None


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    lengths = [len(os.fsencode(part)) for part in path.parts]
    can_exist = 0 < max(lengths, default=0) <= _LONGEST_NAME and "\0" not in name
    is_short = len(os.fsencode(name)) <= _LONGEST_PATH
    return can_exist and is_short and not path.is_absolute() and ".." not in path.parts
