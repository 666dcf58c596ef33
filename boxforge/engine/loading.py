"""From an engine's file to a session: the checks, its plugin, and its default thresholds."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Any

from boxforge.artifact.folder import ENGINE_FILES, LIBRARIES, MANIFEST_FILE
from boxforge.artifact.manifest import RTX
from boxforge.engine import pycuda_calls, tensorrt_calls
from boxforge.engine.build import build_library
from boxforge.engine.plan import plan_engine
from boxforge.engine.session import EngineSession
from boxforge.engine.stored import StoredEngine, machine_obstacle
from boxforge.errors import BoxforgeError, InputError, MissingCapabilityError
from boxforge.native.plugin import PLUGIN_FILE
from boxforge.ops.registry import user_ops

_log = logging.getLogger(__name__)


def described(path: Path) -> StoredEngine | None:
    """None unless the manifest beside the engine describes this very file."""
    with contextlib.suppress(InputError):
        return StoredEngine.at(path)
    return None


def load_engine(path: Path) -> EngineSession:
    try:
        engine = StoredEngine.at(path)
    except InputError as error:
        return _load_undescribed(path, error)
    engine.check_runs_here()
    return EngineSession(
        lambda: tensorrt_calls.deserialise(path, engine.plugin, engine.built.version_compatible),
        engine.thresholds,
    )


def _load_undescribed(path: Path, reason: InputError) -> EngineSession:
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    _check_machine(path)
    if path.with_name(MANIFEST_FILE).exists():
        _log.warning("Loading the engine without its manifest: %s", reason)
    return EngineSession(lambda: _deserialise(path), {})


def _check_machine(path: Path) -> None:
    is_rtx = path.name.endswith(ENGINE_FILES[RTX].removeprefix("model"))
    if obstacle := machine_obstacle(
        is_rtx, ' (`pip install ".[tensorrt]"` in the boxforge folder)'
    ):
        raise MissingCapabilityError(f"cannot run {path}: {obstacle}. Give its ONNX model")
    pycuda_calls.check_available()


def _deserialise(path: Path) -> Any:
    for library in map(path.with_name, LIBRARIES):
        if library.is_file():
            return tensorrt_calls.deserialise(path, library)
    # Only TensorRT can tell whether it needs the plugin, and compiling that takes a while.
    try:
        return tensorrt_calls.deserialise(path, None)
    except BoxforgeError as error:
        refusal = error
    _log.info("%s does not load alone: trying it with boxforge's plugin", path)
    try:
        library = _own_library()
    except MissingCapabilityError as error:
        raise MissingCapabilityError(
            f"{refusal}. If it needs the plugin, put {PLUGIN_FILE} beside it, since that cannot "
            f"be compiled here: {error}"
        ) from None
    return tensorrt_calls.deserialise(path, library)


def _own_library() -> Path:
    return build_library(plan_engine(require_plugin=True), list(user_ops().values()))
