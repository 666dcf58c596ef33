"""The main job: recognise, replace, set the precision, build, verify, write."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from boxforge import bundle
from boxforge.calib import to_fp16
from boxforge.converted import checked_overrides, write_record
from boxforge.engine import build_engine, engine_runner, plan_engine
from boxforge.errors import BoxforgeError, InputError, first_line
from boxforge.files import StrPath, check_output, staged, write_atomically
from boxforge.graph_rewrite import Interface, recognise, replace_tail
from boxforge.images import find_images
from boxforge.models import model_files, read_model
from boxforge.results import Conversion, Rewrite
from boxforge.verify import Progress, verify_models

PRECISIONS = ("fp32", "fp16")

_log = logging.getLogger(__name__)


def rewrite(
    model: StrPath,
    output: StrPath,
    *,
    precision: str = "fp32",
    extra_outputs: bool = False,
    threshold_inputs: bool = False,
    **rules: Any,
) -> Rewrite:
    """Writes `model` to the file `output`, with its post-processing as one op.

    `rules` may set any field of `NmsRules`. With `extra_outputs`, the model also returns
    det_indices and num_overflow. With `threshold_inputs`, it takes both thresholds as inputs.
    """
    overrides = _checked(precision, rules)
    check_output(Path(output), model_files(Path(model)))
    interface = Interface(extra_outputs, threshold_inputs)
    result = _rewrite(Path(model), read_model(Path(model)), precision, overrides, interface)
    write_atomically(Path(output), result.model.SerializeToString())
    return result


def convert(
    model: StrPath,
    images: StrPath,
    output: StrPath,
    *,
    precision: str = "fp16",
    target: str = "local",
    require_plugin: bool = False,
    extra_outputs: bool = False,
    threshold_inputs: bool = False,
    progress: Progress | None = None,
    **rules: Any,
) -> Conversion:
    """Rewrites `model`, builds an engine, checks the detections, and fills the folder `output`.

    A failed check is not an exception: see `passed` and `failures` on the result.
    """
    source, folder, overrides = Path(model), Path(output), _checked(precision, rules)
    check_output(folder, is_folder=True)
    for name in bundle.FILES:
        check_output(folder / name, model_files(source))
    original, paths = read_model(source), find_images(Path(images))
    plan = plan_engine(target, require_plugin)
    interface = Interface(extra_outputs, threshold_inputs)
    rewritten = _rewrite(source, original, precision, overrides, interface)

    with staged(folder, bundle.FILES) as staging:
        if plan.builder:
            _log.info("Building the engine with %s", plan.builder)
        engine = build_engine(plan, rewritten.model, staging)
        _log.info("Comparing detections on %d images", len(paths))
        verdict = verify_models(
            original,
            rewritten.found,
            rewritten.model,
            paths,
            open_engine=partial(engine_runner, engine, staging) if engine.runs_here else None,
            progress=progress,
        )
        result = Conversion(rewritten, engine, verdict, folder)
        bundle.write(result, staging)
    return result


def _checked(precision: str, rules: dict[str, Any]) -> dict[str, Any]:
    if precision not in PRECISIONS:
        raise InputError(f"the precision must be {' or '.join(PRECISIONS)}, not {precision!r}")
    return checked_overrides(rules)


def _rewrite(
    source: Path,
    original: onnx.ModelProto,
    precision: str,
    overrides: dict[str, Any],
    interface: Interface,
) -> Rewrite:
    found = recognise(original)
    rules = replace(found.rules, **overrides)
    model = replace_tail(original, found, rules, interface)
    model, pinned = to_fp16(model) if precision == "fp16" else (model, [])
    write_record(model, overrides)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise BoxforgeError(f"the rewritten model is not valid ONNX: {first_line(error)}") from None
    return Rewrite(source, model, found, rules, overrides, precision, tuple(pinned))
