"""Builds the TensorRT plugin for this machine's CUDA and TensorRT, into a locked cache."""

from __future__ import annotations

import hashlib
import logging
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from boxforge.errors import BoxforgeError
from boxforge.files import write_atomically
from boxforge.native.toolchain import find_cmake, find_gpu, find_nvcc, find_tensorrt_headers

PLUGIN_FILE = "libboxforge_plugin.so"
SOURCES = Path(__file__).parents[1] / "plugins"

_log = logging.getLogger(__name__)


def cache_folder() -> Path:
    if chosen := os.environ.get("BOXFORGE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "boxforge"


def build_plugin(architectures: Sequence[int] = ()) -> Path:
    """The cached library. By default it is for this GPU, or without one for sm_75 and later."""
    headers, nvcc = find_tensorrt_headers(), find_nvcc()
    if not architectures and (gpu := find_gpu()):
        architectures = [gpu.architecture]
    options = [
        "-DBOXFORGE_CPU=OFF",
        "-DBOXFORGE_TENSORRT=ON",
        f"-DTENSORRT_INCLUDE_DIR={headers.folder}",
        f"-DCMAKE_CUDA_COMPILER={nvcc}",
    ]
    if architectures:
        options.append("-DCMAKE_CUDA_ARCHITECTURES=" + ";".join(map(str, architectures)))

    identity = hashlib.sha256(repr((options, headers.version, _run(nvcc, "--version"))).encode())
    for source in sorted(path for path in SOURCES.rglob("*") if path.is_file()):
        identity.update(source.name.encode() + source.read_bytes())
    library = cache_folder() / identity.hexdigest()[:20] / PLUGIN_FILE
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.is_file():
            _log.info("Compiling the plugin for TensorRT %d.%d", *headers.version)
            with tempfile.TemporaryDirectory() as folder:
                _run(find_cmake(), "-S", SOURCES.resolve(), "-B", folder, *options)
                _run(find_cmake(), "--build", folder, "--parallel", os.cpu_count() or 1)
                write_atomically(library, Path(folder, PLUGIN_FILE).read_bytes())
    return library


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        last_lines = (done.stderr or done.stdout).strip().splitlines()[-20:]
        raise BoxforgeError("\n".join(["the plugin did not compile:", *last_lines]))
    return done.stdout
