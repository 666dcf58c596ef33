"""`check_op`: compiles a user's ops, and has them checked."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from boxforge.errors import InputError, MissingCapabilityError
from boxforge.files.writing import StrPath
from boxforge.native.toolchain import find_gpu
from boxforge.op_checks import compiling
from boxforge.op_checks.attribute_values import fixed_values
from boxforge.op_checks.results import OpCheck
from boxforge.op_checks.watching import WHOLE_MODEL, Job, watch
from boxforge.ops.registry import load_ops, user_ops, using_ops
from boxforge.ops.schema import Op, Values

_log = logging.getLogger(__name__)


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
    model_path, images_path = (str(one) if one else None for one in (model, images))
    names = [*(only or fixed), *[WHOLE_MODEL] * bool(model)]
    job = Job(str(path), names, {}, fixed, seed, model_path, images_path)
    notes, gpu = list[tuple[str, str]](), find_gpu() if cuda else None
    with ThreadPoolExecutor(1) as pool:
        on_gpu = pool.submit(compiling.gpu_library, ops, gpu) if gpu else None
        compiled = pool.submit(compiling.compile_with_nvcc, ops) if cuda and not gpu else None
        libraries = compiling.executor_libraries(ops)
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
        notes.append(("Not done", "a run on a GPU" + ": none was found" * cuda))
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
        from boxforge.graph_rewrite.user_rules.applying import _rules_of

        _rules_of(ops)
    if model:
        from boxforge.feeding.feeder import checked_samples
        from boxforge.models import read_model

        checked_samples(read_model(Path(model)), images)
