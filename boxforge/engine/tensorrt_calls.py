"""Every call into TensorRT. `python -m` on this module builds one engine, as build.py asks.

Polygraphy picks TensorRT or TensorRT-RTX from the environment when it is first imported, and a
builder may abort, so each build has a process of its own.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from boxforge.errors import BoxforgeError
from boxforge.native.toolchain import OLDEST_TENSORRT, in_cuda_wheels
from boxforge.ops import OPS


def _tensorrt() -> Any:
    from polygraphy.mod.trt_importer import lazy_import_trt

    return lazy_import_trt()


def load_plugin(path: Path) -> None:
    registry = _tensorrt().get_plugin_registry()
    # Polygraphy's LoadPlugins only opens the file, and load_library fails without a word.
    registry.load_library(str(path))
    for op in OPS.values():
        if registry.get_creator(op.name, str(op.version), "") is None:
            raise BoxforgeError(f"TensorRT did not register {op.name} from {path}")


def _load_cuda_runtime() -> None:
    """Polygraphy searches LD_LIBRARY_PATH, but not the folder of CUDA 13's wheels."""
    from polygraphy import cuda

    folders = [os.environ.get("LD_LIBRARY_PATH"), *in_cuda_wheels("lib")]
    with mock.patch.dict(os.environ, LD_LIBRARY_PATH=":".join(map(str, filter(None, folders)))):
        cuda.wrapper()


def open_runner(engine: Path, plugin: Path | None) -> Any:
    from polygraphy.backend.trt import TrtRunner, engine_from_bytes

    _load_cuda_runtime()
    if plugin:
        load_plugin(plugin)
    return TrtRunner(engine_from_bytes(engine.read_bytes()), name="TensorRT engine")


def check_plugin_layer(network: Any) -> None:
    kinds = {network.get_layer(index).type for index in range(network.num_layers)}
    if _tensorrt().LayerType.PLUGIN_V3 not in kinds:
        raise BoxforgeError("TensorRT parsed the model without the plugin layer")


def build(
    model: str,
    engine: str,
    profile: dict[str, Sequence[int]],
    plugin: str | None,
    rtx_architectures: Sequence[int],
) -> str:
    """Writes a plain plan, and returns the builder's version."""
    from polygraphy.backend import trt as backend

    version = str(_tensorrt().__version__)
    options = {"profiles": [backend.Profile()]}
    for name, shape in profile.items():
        options["profiles"][0].add(name, min=shape, opt=shape, max=shape)
    if rtx_architectures:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        capabilities = [divmod(architecture, 10) for architecture in rtx_architectures]
        config = CreateConfigRTX(compute_capabilities=capabilities, **options)
    elif tuple(map(int, version.split(".")[:2])) < OLDEST_TENSORRT:
        raise BoxforgeError(f"TensorRT is {version}; boxforge needs 10.3 or newer")
    else:
        config = backend.CreateConfig(**options)

    if plugin:
        load_plugin(Path(plugin))
    builder, network, parser = backend.network_from_onnx_path(model, strongly_typed=True)
    if plugin:
        check_plugin_layer(network)
    Path(engine).write_bytes(backend.engine_bytes_from_network((builder, network, parser), config))
    return version


if __name__ == "__main__":
    try:
        reply = {"version": build(**json.load(sys.stdin))}
    except Exception as failure:
        reply = {"error": " ".join(str(failure).split())[:600] or type(failure).__name__}
    Path(sys.argv[1]).write_text(json.dumps(reply))
