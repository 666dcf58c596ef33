"""Opens what is to be timed, and says what it runs on."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import platform
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from boxforge.artifact.model import default_thresholds, op_nodes
from boxforge.engine import ENGINE_FILES, EnginePlan, build_engine
from boxforge.engine.loading import described, is_engine, load_engine
from boxforge.engine.plan import STANDARD
from boxforge.engine.session import EngineSession
from boxforge.errors import BoxforgeError, InputError, MissingCapabilityError
from boxforge.files.writing import recover
from boxforge.models import fed_inputs, open_session, read_model, run_session
from boxforge.native import toolchain
from boxforge.ops.nodes import function_for
from boxforge.ops.user_nodes import user_nodes
from boxforge.runners.loaded import Model

Feeds = dict[str, np.ndarray]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Side:
    path: Path
    #: For an engine, perhaps only its inputs and metadata.
    model: onnx.ModelProto
    run: Callable[[Feeds], object]
    device: str
    hardware: str
    runtime: str
    defaults: Mapping[str, np.ndarray] = field(default_factory=dict)
    engine: EngineSession | None = None
    notes: tuple[str, ...] = ()

    @property
    def input_names(self) -> list[str]:
        if self.engine:
            return self.engine.input_names
        return [one.name for one in fed_inputs(self.model)]


def open_side(path: Path, opened: contextlib.ExitStack) -> Side:
    """A folder stands for its engine if that runs here, and otherwise for its model."""
    if not path.is_dir():
        return _on_gpu(path, opened) if is_engine(path) else _on_cpu(path)
    recover(path)
    model, engine, notes = path / "model.onnx", path / ENGINE_FILES[STANDARD], list[str]()
    if engine.is_file():
        try:
            return _on_gpu(engine, opened)
        except MissingCapabilityError as error:
            if not model.is_file():
                raise
            notes.append(f"{model.name} stands in for the engine: {error}")
    elif not model.is_file():
        raise InputError(f"{path} holds no {model.name} or {engine.name}: `convert` writes those")
    side = _on_cpu(model)
    return replace(side, notes=(*notes, *side.notes))


def as_plain_engine(side: Side, feeds: Feeds, opened: contextlib.ExitStack) -> Side:
    """The model as TensorRT alone would run it, or as it was if that fails."""
    _log.info("Building a plain engine of %s to compare with. This can take minutes", side.path)
    plan = EnginePlan(STANDARD, toolchain.find_gpu(), obstacle="it is the benchmark's baseline")
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = build_engine(plan, side.model, Path(folder), feeds)
            if built.file is None:
                raise BoxforgeError(built.error)
            plain = _on_gpu(Path(folder, built.file), opened)
        plain.run({name: feeds[name] for name in plain.input_names if name in feeds})
    except BoxforgeError as error:
        note = f"{side.path} ran on the CPU, as TensorRT could not run it as it is: {error}"
        return replace(side, notes=(*side.notes, note))
    runtime = f"{plain.runtime}, as a plain engine with the file's own types"
    return replace(plain, path=side.path, model=side.model, runtime=runtime)


def _on_cpu(path: Path) -> Side:
    model, runtime = read_model(path), f"onnxruntime {onnxruntime.__version__}"
    run: Callable[[Feeds], object]
    bare = set[str]()
    if op_nodes(model) or user_nodes(model):
        # The executor is made to check a kernel, and its time says nothing.
        loaded = Model(model, without_kernels=True)
        run, runtime = loaded.run, f"{runtime} with boxforge's native ops"
        bare = {one.op_type for one in user_nodes(model) if not function_for(model, one)}
    else:
        run = functools.partial(run_session, open_session(model))
    types = {one.data_type for one in model.graph.initializer}
    is_lowered = onnx.TensorProto.FLOAT16 in types or any(
        node.op_type == "DequantizeLinear" for node in model.graph.node
    )
    note = f"{path} is in FP16 or INT8, which can slow a CPU down: only an engine shows its gain"
    defaults = default_thresholds(model)
    notes = [note] * is_lowered + [
        f"{name} has no ONNX function, so its NumPy reference is timed" for name in sorted(bare)
    ]
    return Side(path, model, run, "cpu", _processor(), runtime, defaults, None, tuple(notes))


def _on_gpu(path: Path, opened: contextlib.ExitStack) -> Side:
    engine, stored = opened.enter_context(load_engine(path)), described(path)
    model, gpu = stored.model if stored else _inputs_of(engine), toolchain.find_gpu()
    hardware = f"{gpu.name}, sm_{gpu.architecture}" if gpu else "unknown"
    runtime = f"TensorRT {toolchain.tensorrt_version()}"
    return Side(path, model, engine.run, "gpu", hardware, runtime, engine.defaults, engine)


def _inputs_of(engine: EngineSession) -> onnx.ModelProto:
    """At the shapes that it was tuned for, but with an open batch where it takes several."""
    model = onnx.ModelProto()
    for name, one in engine.inputs.items():
        shape = list[int | str](one.opt)
        if one.shape[:1] == (-1,):
            shape[0] = "batch"
        dtype = helper.np_dtype_to_tensor_dtype(one.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
    return model


def _processor() -> str:
    name, cores = platform.machine(), len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        name = found[1] if found else name
    return f"{name}, {cores} core{'s' * (cores > 1)}"
