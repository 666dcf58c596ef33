"""From an engine's file to a session: the checks, its plugin, and its default thresholds."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Any

import numpy as np

from boxforge.artifact.model import default_thresholds
from boxforge.engine import pycuda_calls, tensorrt_calls
from boxforge.engine.plan import ENGINE_FILES, PYTHON, RTX, plan_engine
from boxforge.engine.session import EngineSession
from boxforge.engine.stored import StoredEngine, is_engine
from boxforge.errors import BoxforgeError, InputError, MissingCapabilityError
from boxforge.native import toolchain
from boxforge.native.cuda import CUDA_FILE, build_cuda_library
from boxforge.native.plugin import PLUGIN_FILE, build_plugin
from boxforge.ops.nms_common import THRESHOLD_INPUTS
from boxforge.ops.registry import user_ops
from boxforge.rules import NmsRules

__all__ = ["described", "is_engine", "load_engine"]

_LIBRARIES = (PLUGIN_FILE, CUDA_FILE)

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
        lambda: tensorrt_calls.deserialise(path, engine.plugin, engine.version_compatible),
        default_thresholds(engine.model) if engine.model.graph.node else _thresholds(engine.rules),
    )


def _load_undescribed(path: Path, reason: InputError) -> EngineSession:
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    _check_machine(path)
    if path.with_name("manifest.json").exists():
        _log.warning("Loading the engine without its manifest: %s", reason)
    return EngineSession(lambda: _deserialise(path), {})


def _check_machine(path: Path) -> None:
    problem = None
    if path.name.endswith(ENGINE_FILES[RTX].removeprefix("model")):
        problem = "boxforge builds TensorRT-RTX engines, but cannot run them"
    elif not toolchain.find_gpu():
        problem = "this machine has no GPU"
    elif not toolchain.is_installed("tensorrt"):
        problem = 'TensorRT is not installed (`pip install ".[tensorrt]"` in the boxforge folder)'
    if problem:
        raise MissingCapabilityError(f"cannot run {path}: {problem}. Give its ONNX model")
    pycuda_calls.check_available()


def _thresholds(rules: NmsRules | None) -> dict[str, np.ndarray]:
    names = [one.name for one in THRESHOLD_INPUTS] if rules else []
    return {name: np.array([getattr(rules, name)], np.float32) for name in names}


def _deserialise(path: Path) -> Any:
    for library in map(path.with_name, _LIBRARIES):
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
    plan, ops = plan_engine(require_plugin=True), list(user_ops().values())
    if plan.adapter == PYTHON and plan.gpu:
        return build_cuda_library(plan.gpu.architecture, ops)
    return build_plugin((), ops)
