"""A user's CUDA kernel on the CPU: compiled by a host compiler, with plugins/executor."""

from __future__ import annotations

import ctypes
import logging
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from boxforge.errors import MissingCapabilityError
from boxforge.native.cache import SOURCES, cached_build
from boxforge.native.library import open_library
from boxforge.native.toolchain import run_tool
from boxforge.native.user_sources import generated_sources, write_as_one_unit
from boxforge.ops.schema import Op

#: The part of the core that knows no op.
_GENERIC = ("attributes", "c_interface", "op", "plan", "signature")
_OPTIONS = (
    *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wno-unknown-pragmas"),
    # CUDA code reads bytes as words, and its int8 and signed overflow behave alike everywhere.
    *("-fno-strict-aliasing", "-fsigned-char", "-fwrapv"),
    *(f"-I{SOURCES / folder}" for folder in (".", "include", "executor")),
)
#: For executor/device_guard.cpp. It is idle outside a check, so one build serves both uses.
_GUARD_OPTIONS = ("-DEXECUTOR_GUARD", "-fsanitize=alignment")
#: No kernel runs the schema's containers, and with those checks they are slow to optimise.
_PRELUDE = """#pragma GCC push_options
#pragma GCC optimize("O0")
#include <string>
#include <vector>
#include "core/schema.hpp"
#pragma GCC pop_options
"""

_log = logging.getLogger(__name__)


def find_host_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else (["g++"], ["c++"], ["clang++"]):
        if shutil.which(command[0]):
            return command
    raise MissingCapabilityError("no C++ compiler was found: install g++, or set CXX")


def executor_library(ops: Sequence[Op]) -> ctypes.CDLL:
    """The C interface to these user ops, on host memory."""
    return open_library(build_executor_library(ops))


def build_executor_library(ops: Sequence[Op]) -> Path:
    compiler, name = [*find_host_compiler(), *_OPTIONS], "libboxforge_executor.so"
    identity, generated = (compiler, run_tool(*compiler, "--version")), generated_sources(ops)

    def shared_part(part: str, level: str, files: Sequence[str]) -> Path:
        def build(folder: Path) -> None:
            source = write_as_one_unit(files, folder / "all.cpp")
            run_tool(*compiler, level, "-c", source, "-o", folder / part)

        return cached_build(part, (identity, level), build)

    def build(folder: Path) -> None:
        _log.info("Compiling %s for the CPU", ", ".join(op.name for op in ops))
        core = shared_part("core.o", "-O0", [f"core/{unit}.cpp" for unit in _GENERIC])
        executor = shared_part("executor.o", "-O1", ["executor/device_guard.cpp"])
        # As one file, since the headers take most of the time.
        source = folder / "ops.cpp"
        source.write_text("".join([_PRELUDE, *generated.values()]), encoding="utf-8")
        run_tool(*compiler, *_GUARD_OPTIONS, "-O1", "-c", source, "-o", own := folder / "ops.o")
        # Linked apart, or the compiler would add the sanitizer's library.
        run_tool(*compiler, "-shared", own, core, executor, "-o", folder / name)

    return cached_build(name, (identity, _GUARD_OPTIONS, _PRELUDE, generated), build)
