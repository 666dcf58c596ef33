"""`check_op`: compiles a user's ops, and has them checked."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from boxforge.errors import BoxforgeError, InputError, MissingCapabilityError
from boxforge.files.writing import StrPath
from boxforge.native.cache import SOURCES, cached_build
from boxforge.native.cuda import build_cuda_library
from boxforge.native.executor import build_executor_library
from boxforge.native.toolchain import Gpu, find_gpu, find_nvcc, known_architectures, run_tool
from boxforge.native.user_sources import generated_sources, included_files
from boxforge.op_checks.drawing import fixed_values
from boxforge.op_checks.results import OpCheck
from boxforge.op_checks.watching import WHOLE_MODEL, CheckJob, watch
from boxforge.ops.registry import load_ops, user_ops, using_ops
from boxforge.ops.schema import Op, Values

_log = logging.getLogger(__name__)

_USUAL_ARCHITECTURE = 80


def check_op(
    path: StrPath,
    model: StrPath | None = None,
    images: StrPath | None = None,
    seed: int = 0,
    attributes: Values | None = None,
    *,
    time_limit: float = 20,
    cuda: bool = True,
    only: Sequence[str] = (),
) -> OpCheck:
    """Checks each op declared at `path`: alone, in a two-node graph, and then in `model`.

    `attributes` keep these values in every case. `time_limit` is in seconds, for one run of a
    kernel. Without `cuda`, neither nvcc nor a GPU is used. `only` names the ops to check.
    """
    with using_ops(path):
        user_ops()  # It refuses two ops of one name.
    ops = load_ops(path)
    fixed = fixed_values(ops, attributes or {})
    _check_arguments(ops, model, images, seed, time_limit)
    for name in set(only) - set(fixed):
        raise InputError(f"{path} declares no op named {name}")
    model_path, images_path = (str(given) if given else None for given in (model, images))
    names = [*(only or fixed), WHOLE_MODEL] if model else list(only or fixed)
    job = CheckJob(
        str(path),
        names,
        libraries={},
        attributes=fixed,
        seed=seed,
        model=model_path,
        images=images_path,
    )
    notes, gpu = list[tuple[str, str]](), find_gpu() if cuda else None
    with ThreadPoolExecutor(1) as pool:
        on_gpu = pool.submit(gpu_library, ops, gpu) if gpu else None
        compiled = pool.submit(compile_with_nvcc, ops) if cuda and not gpu else None
        libraries = executor_libraries(ops)
        job = replace(job, libraries={name: libraries[name] for name in only or fixed})
        try:
            if gpu and on_gpu:
                job = replace(job, gpu_library=on_gpu.result(), gpu_name=gpu.name)
        except MissingCapabilityError as error:
            notes.append(("Not done", f"nothing ran on {gpu and gpu.name}: {error}"))
        _log.info("Checking %s", ", ".join(job.subjects))
        subjects = watch(job, time_limit)
        try:
            if compiled:
                notes.append(("nvcc", f"compiles the kernel for sm_{compiled.result()}"))
        except MissingCapabilityError as error:
            notes.append(("Not done", f"a compile for a GPU: {error}"))
    if not gpu:
        notes.append(("Not done", "a run on a GPU: none was found" if cuda else "a run on a GPU"))
    if model and subjects[-1].name != WHOLE_MODEL:
        notes.append(("Not done", "the whole model, since an op fails by itself"))
    if not model and any(op.rules for op in ops):
        notes.append(("Not done", "the rules: give --model a model that has their chain"))
    return OpCheck(subjects, notes)


def _check_arguments(
    ops: Sequence[Op], model: StrPath | None, images: StrPath | None, seed: int, time_limit: float
) -> None:
    """Ahead of the compiler, so that a slip is named at once."""
    if seed < 0 or not 0 < time_limit < 1e6:
        raise InputError("the seed must not be negative, and the time limit must be positive")
    if images and not model:
        raise InputError("--images are inputs for a model: give --model too")
    if any(op.rules for op in ops):
        from boxforge.graph_rewrite.user_rules.applying import checked_rules

        checked_rules(ops)
    if model:
        from boxforge.feeding.feeder import checked_samples
        from boxforge.models import read_model

        checked_samples(read_model(Path(model)), images)


@contextlib.contextmanager
def _as_bad_input(compiler: str) -> Iterator[None]:
    """A kernel that does not compile is the user's to put right."""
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
        sources = (
            file.read_text(errors="replace") for file in included_files(Path(str(op.kernel)))
        )
        if not any(op.name in source or "##" in source for source in sources):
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
    architecture = min(
        known_architectures(nvcc), key=lambda known: abs(known - _USUAL_ARCHITECTURE)
    )
    options = ["-std=c++17", f"-arch=sm_{architecture}", f"-I{SOURCES}", f"-I{SOURCES / 'include'}"]

    def build(folder: Path) -> None:
        (source := folder / "ops.cu").write_text("".join(sources.values()), encoding="utf-8")
        # Its front end judges host code too, and the host compiler has had its turn.
        run_tool(nvcc, *options, "--cubin", source, "-o", folder / "ops.cubin")

    with _as_bad_input("in nvcc"):
        cached_build("ops.cubin", (options, run_tool(nvcc, "--version"), sources), build)
    return architecture
