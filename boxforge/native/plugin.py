"""Builds the TensorRT plugin for this machine's CUDA and TensorRT, into a locked cache."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from boxforge.native.cache import SOURCES, cached_build
from boxforge.native.toolchain import (
    check_architectures,
    find_cmake,
    find_gpu,
    find_nvcc,
    find_tensorrt_headers,
    run_tool,
)
from boxforge.native.user_sources import generated_sources, write_sources
from boxforge.ops.schema import Op

PLUGIN_FILE = "libboxforge_plugin.so"

_log = logging.getLogger(__name__)


def build_plugin(architectures: Sequence[int] = (), user_ops: Sequence[Op] = ()) -> Path:
    """The cached library. By default it is for this GPU, or without one for all that nvcc knows."""
    headers, nvcc = find_tensorrt_headers(), find_nvcc()
    if not architectures and (gpu := find_gpu()):
        architectures = [gpu.architecture]
    check_architectures(nvcc, architectures)
    options = [
        "-DBOXFORGE_CPU=OFF",
        "-DBOXFORGE_TENSORRT=ON",
        f"-DTENSORRT_INCLUDE_DIR={headers.folder}",
        f"-DCMAKE_CUDA_COMPILER={nvcc}",
    ]
    if architectures:
        options.append("-DCMAKE_CUDA_ARCHITECTURES=" + ";".join(map(str, architectures)))

    generated = generated_sources(user_ops)

    def build(folder: Path) -> None:
        write_sources(generated, folder / "user")
        _log.info("Compiling the plugin for TensorRT %d.%d", *headers.version)
        cmake, user_option = find_cmake(), f"-DBOXFORGE_USER_OPS={folder / 'user'}"
        run_tool(cmake, "-S", SOURCES.resolve(), "-B", folder, *options, user_option)
        run_tool(cmake, "--build", folder, "--parallel", os.cpu_count() or 1)

    settings = options, headers.version, run_tool(nvcc, "--version"), generated
    return cached_build(PLUGIN_FILE, settings, build)
