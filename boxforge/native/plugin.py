"""Builds the TensorRT plugin for this machine's CUDA and TensorRT, into a locked cache."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from boxforge.native.architectures import check_architectures
from boxforge.native.cache import SOURCES, cached_build, run_tool
from boxforge.native.toolchain import find_cmake, find_gpu, find_nvcc, find_tensorrt_headers

PLUGIN_FILE = "libboxforge_plugin.so"

_log = logging.getLogger(__name__)


def build_plugin(architectures: Sequence[int] = ()) -> Path:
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

    def build(folder: Path) -> None:
        _log.info("Compiling the plugin for TensorRT %d.%d", *headers.version)
        run_tool(find_cmake(), "-S", SOURCES.resolve(), "-B", folder, *options)
        run_tool(find_cmake(), "--build", folder, "--parallel", os.cpu_count() or 1)

    return cached_build(PLUGIN_FILE, (options, headers.version, run_tool(nvcc, "--version")), build)
