"""The builds that a check needs. A kernel that does not compile is bad input."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from boxforge.errors import BoxforgeError, InputError, MissingCapabilityError
from boxforge.native.architectures import known_architectures
from boxforge.native.cache import SOURCES, cached_build, run_tool
from boxforge.native.cuda import build_cuda_library
from boxforge.native.executor import build_executor_library
from boxforge.native.toolchain import Gpu, find_nvcc
from boxforge.native.user_sources import generated_sources, included_files
from boxforge.ops.schema import Op

_USUAL_ARCHITECTURE = 80


@contextlib.contextmanager
def _as_bad_input(compiler: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MissingCapabilityError):
        raise
    except BoxforgeError as error:
        raise InputError(f"{compiler}, {error}") from None


def executor_libraries(ops: Sequence[Op]) -> dict[str, str]:
    """By the op's name. The ops of one kernel file share a library."""
    libraries: dict[str, str] = {}
    for op in ops:
        sources = (one.read_text(errors="replace") for one in included_files(Path(str(op.kernel))))
        if not any(op.name in one or "##" in one for one in sources):
            raise InputError(f"{op.kernel} must define `struct {op.name} : Kernel`")
    with _as_bad_input("for the CPU executor"):
        for kernel in dict.fromkeys(op.kernel for op in ops):
            own = [op for op in ops if op.kernel == kernel]
            libraries |= dict.fromkeys((op.name for op in own), str(build_executor_library(own)))
    return libraries


def gpu_library(ops: Sequence[Op], gpu: Gpu) -> str:
    with _as_bad_input("in nvcc"):
        return str(build_cuda_library(gpu.architecture, ops))


def compile_with_nvcc(ops: Sequence[Op]) -> int:
    """The executor takes code that nvcc refuses. Gives the architecture."""
    nvcc, sources = find_nvcc(), generated_sources(ops)
    architecture = min(known_architectures(nvcc), key=lambda one: abs(one - _USUAL_ARCHITECTURE))
    options = ["-std=c++17", f"-arch=sm_{architecture}", f"-I{SOURCES}", f"-I{SOURCES / 'include'}"]

    def build(folder: Path) -> None:
        (source := folder / "ops.cu").write_text("".join(sources.values()), encoding="utf-8")
        # Its front end judges host code too, and the host compiler has had its turn.
        run_tool(nvcc, *options, "--cubin", source, "-o", folder / "ops.cubin")

    with _as_bad_input("in nvcc"):
        cached_build("ops.cubin", (options, run_tool(nvcc, "--version"), sources), build)
    return architecture
