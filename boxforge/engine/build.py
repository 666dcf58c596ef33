"""Carries an engine plan out, and says what came of it."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxforge.engine import tensorrt_calls
from boxforge.engine.plan import ENGINE_FILES, RTX, STANDARD, EnginePlan
from boxforge.errors import BoxforgeError
from boxforge.models import ImageInput, declared_shape, fed_inputs, sample_feeds
from boxforge.native.plugin import PLUGIN_FILE, build_plugin
from boxforge.ops.bodies.selection import TOP_K_LIMIT
from boxforge.ops.nodes import without_functions

_RTX_ARCHITECTURES = (86, 89, 120)
_RTX_GPUS = "RTX 30, 40 and 50 series GPUs (sm_86, sm_89, sm_120)"


@dataclass(frozen=True)
class Engine:
    #: The engine's file name, or None if none was built.
    file: str | None
    #: What the user should know about it, in sentences.
    notes: tuple[str, ...]
    builder: str | None = None
    builder_version: str | None = None
    gpus: str | None = None
    plugin_file: str | None = None
    input_shape: tuple[int, ...] | None = None
    #: Why a build that should have worked did not.
    error: str | None = None

    @property
    def runs_here(self) -> bool:
        return self.file is not None and self.builder == STANDARD


def build_engine(
    plan: EnginePlan,
    model: onnx.ModelProto,
    folder: Path,
    feeds: Mapping[str, np.ndarray] | None = None,
) -> Engine:
    """Writes the engine, and the plugin library if it needs one, into `folder`.

    It takes inputs of the shapes of `feeds`, by default the model's usual ones.
    """
    if plan.builder is None:
        return Engine(None, (f"No engine was built: {plan.obstacle}.", plan.advice()))
    file, feeds = ENGINE_FILES[plan.builder], feeds or sample_feeds(model, ImageInput.find(model))
    largest = max(feeds, key=lambda name: feeds[name].size)
    dynamic = [
        one.name
        for one in fed_inputs(model)
        if not all(isinstance(dim, int) for dim in declared_shape(one))
    ]
    profile = {name: feeds[name].shape for name in [largest, *dynamic]}
    try:
        plugin = None if plan.obstacle else build_plugin()
        version = _run_builder(plan, model, profile, plugin, folder / file)
    except BoxforgeError as error:
        (folder / file).unlink(missing_ok=True)
        return Engine(None, (), plan.builder, error=f"the engine did not build: {error}")

    if plan.gpu:
        gpus = f"{plan.gpu.name} (sm_{plan.gpu.architecture})"
        notes = [f"{file} was built with TensorRT {version} for {gpus}."]
    else:
        gpus = _RTX_GPUS
        notes = [
            f"{file} was built but not run, with TensorRT-RTX {version}.",
            f"It is for {gpus}, and does not load on a Jetson or in standard TensorRT.",
            "It holds no plugin: our ops are standard layers, from their ONNX functions.",
        ]
    if plugin:
        shutil.copy(plugin, folder / PLUGIN_FILE)
        notes.append(f"It holds the plugin layer: load {PLUGIN_FILE} before the engine.")
    else:
        notes += [
            f"Those layers cannot take more than {TOP_K_LIMIT} candidates an image.",
            plan.advice(),
        ]
    if dynamic:
        shapes = " and ".join(str(list(profile[name])) for name in dynamic)
        notes.append(f"The model is dynamic, but the engine takes only {shapes}.")
    plugin_file = PLUGIN_FILE if plugin else None
    return Engine(file, tuple(notes), plan.builder, version, gpus, plugin_file, profile[largest])


def engine_runner(engine: Engine, folder: Path) -> Any:
    """A Polygraphy runner for an engine that runs here."""
    plugin = folder / engine.plugin_file if engine.plugin_file else None
    return tensorrt_calls.open_runner(folder / str(engine.file), plugin)


def _run_builder(
    plan: EnginePlan,
    model: onnx.ModelProto,
    profile: Mapping[str, tuple[int, ...]],
    plugin: Path | None,
    engine: Path,
) -> str:
    is_rtx = plan.builder == RTX
    with tempfile.TemporaryDirectory() as scratch:
        source, reply = Path(scratch, "model.onnx"), Path(scratch, "reply.json")
        onnx.save(without_functions(model) if plugin else model, source)
        request = {
            "model": str(source),
            "engine": str(engine.absolute()),
            "profile": profile,
            "plugin": str(plugin.absolute()) if plugin else None,
            "rtx_architectures": _RTX_ARCHITECTURES if is_rtx else (),
        }
        done = subprocess.run(
            [sys.executable, "-m", tensorrt_calls.__name__, str(reply)],
            input=json.dumps(request),
            env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(is_rtx))},
            cwd=scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        answer = json.loads(reply.read_text()) if reply.exists() else {}
    if "version" in answer:
        return answer["version"]
    log = done.stdout.strip().splitlines()
    logged = next((line for line in log if line.startswith("[E]")), "".join(log[-1:]))
    if parsing := re.search(r"While parsing node number \d+ \[(\w+) -> (.*)\]", done.stdout):
        logged = f"at the {parsing[1]} node that makes {parsing[2]}: {logged}"
    problem = answer.get("error", f"the builder died with status {done.returncode}")
    raise BoxforgeError(f"{problem} {logged[:400]}".strip())
