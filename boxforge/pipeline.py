"""The main job: recognise, replace, set the precision, build, verify, write."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from boxforge.calib.cache import CALIBRATION_FILE
from boxforge.calib.options import Data
from boxforge.errors import InputError
from boxforge.feeding import (
    PreprocessingLike,
    Sample,
    checked_samples,
    resolve_preprocessing,
    sample_files,
)
from boxforge.files import StrPath, check_output, staged, write_atomically
from boxforge.graph_rewrite import Interface, Recognition
from boxforge.graph_rewrite.samples import Samples
from boxforge.models import model_files, read_model
from boxforge.results import Conversion, Rewrite
from boxforge.rewriting import Choices, rewrite_model

if TYPE_CHECKING:
    from boxforge.verify import Progress

_log = logging.getLogger(__name__)


def rewrite(
    model: StrPath,
    output: StrPath,
    *,
    precision: str = "fp32",
    head: StrPath | None = None,
    preprocessing: PreprocessingLike = None,
    keep_outputs: bool = False,
    dump: StrPath | None = None,
    extra_outputs: bool = False,
    threshold_inputs: bool = False,
    keep_fp32: str | Sequence[str] | None = None,
    calibration: StrPath | None = None,
    calib_images: StrPath | None = None,
    method: str | None = None,
    percentile: float | None = None,
    progress: Progress | None = None,
    **rules: Any,
) -> Rewrite:
    """Writes `model` to the file `output`, with its post-processing as one op.

    `rules` may set any field of `NmsRules`. `head` and `preprocessing` are TOML files or presets.
    `preprocessing` may also be a `Preprocessing`, or a mapping of the keys to change.
    With `keep_outputs`, the model returns what its own NMS did. With `extra_outputs`, it also
    returns det_indices and num_overflow. With `threshold_inputs`, it takes both thresholds as
    inputs. The folder `dump` gets the graph after each pass.

    The nodes that `keep_fp32` names stay FP32. Ranges come from the cache `calibration`, or from
    `calib_images`. INT8 needs one of them, and takes its ranges by `method`.
    """
    interface = Interface(extra_outputs, threshold_inputs, keep_outputs)
    choices = Choices.checked(
        precision, rules, head, preprocessing, interface, dump, keep_fp32=keep_fp32, method=method,
        percentile=percentile, calibration=calibration, calib_images=calib_images,
    )  # fmt: skip
    source, original = Path(model), _read(model, choices)
    check_output(Path(output), _files_read(source, calibration, calib_images))
    data = Data((), _samples_if_given(original, calib_images), progress)
    result = rewrite_model(source, original, choices, data=data)
    write_atomically(Path(output), result.model.SerializeToString())
    return result


def calibrate(
    model: StrPath,
    images: StrPath,
    output: StrPath,
    *,
    head: StrPath | None = None,
    preprocessing: PreprocessingLike = None,
    keep_fp32: str | Sequence[str] | None = None,
    method: str | None = None,
    percentile: float | None = None,
    max_drop: float | None = None,
    val_images: StrPath | None = None,
    progress: Progress | None = None,
) -> Rewrite:
    """Writes the calibration cache `output`, for `convert` to reuse on any machine.

    Under `max_drop` it also holds the layers that return to FP16. That budget is judged on
    `val_images`, or else on half of `images`: see `plan.failures` of the result.
    """
    choices = Choices.checked(
        "int8", {}, head, preprocessing, Interface(), None, keep_fp32=keep_fp32, method=method,
        percentile=percentile, max_drop=max_drop,
    )  # fmt: skip
    if val_images is not None and max_drop is None:
        raise InputError("--val-images only judges a budget: add --max-drop")
    source, original = Path(model), _read(model, choices)
    check_output(Path(output), _files_read(source, None, images, val_images))
    samples = checked_samples(original, images)
    judging = () if max_drop is None else _samples_if_given(original, val_images) or samples
    result = rewrite_model(source, original, choices, data=Data(judging, samples, progress))
    if not result.plan.calibration:
        raise InputError("the model needs no calibration: it has its own Q/DQ, which stays")
    write_atomically(Path(output), result.plan.calibration.to_bytes())
    return result


def convert(
    model: StrPath,
    images: StrPath | None,
    output: StrPath,
    *,
    precision: str = "fp16",
    target: str = "local",
    require_plugin: bool = False,
    head: StrPath | None = None,
    preprocessing: PreprocessingLike = None,
    keep_outputs: bool = False,
    dump: StrPath | None = None,
    extra_outputs: bool = False,
    threshold_inputs: bool = False,
    keep_fp32: str | Sequence[str] | None = None,
    calibration: StrPath | None = None,
    calib_images: StrPath | None = None,
    method: str | None = None,
    percentile: float | None = None,
    max_drop: float | None = None,
    labels: StrPath | None = None,
    tolerance: str | Sequence[str] | Mapping[str, float] | None = None,
    layers: bool = False,
    progress: Progress | None = None,
    **rules: Any,
) -> Conversion:
    """Rewrites `model`, builds an engine, checks the detections, and fills the folder `output`.

    `images` holds images or ready tensors, and may be None for a model that takes no image. A
    quantised backbone that TensorRT cannot parse is dequantised. With neither `calibration` nor
    `calib_images`, INT8 calibrates on half of `images`. `max_drop` is the AP that it may cost.
    A failed check is not an exception: see `passed` and `failures`.
    """
    # Imported here, so that `rewrite` does not wait for Polygraphy and Jinja.
    from boxforge import bundle
    from boxforge.engine import build_engine, engine_runner, plan_engine
    from boxforge.verify import Settings, labels_for, verify_prepared

    source, folder = Path(model), Path(output)
    interface = Interface(extra_outputs, threshold_inputs, keep_outputs)
    choices = Choices.checked(
        precision, rules, head, preprocessing, interface, dump, keep_fp32=keep_fp32, method=method,
        percentile=percentile, max_drop=max_drop, calibration=calibration,
        calib_images=calib_images,
    )  # fmt: skip
    settings = Settings.checked(tolerance, layers)
    check_output(folder, is_folder=True)
    for name in bundle.FILES:
        check_output(folder / name, _files_read(source, calibration, labels))
    if precision == "int8":
        check_output(folder / CALIBRATION_FILE, _files_read(source, None, labels))
    original = _read(source, choices)
    samples, plan = checked_samples(original, images), plan_engine(target, require_plugin)
    truth = None

    def read_labels(found: Recognition | None) -> None:
        nonlocal truth
        count = found.class_count if found else None
        truth = None if labels is None else labels_for(labels, original, count, samples)

    data = Data(samples, _samples_if_given(original, calib_images), progress)
    rewritten = rewrite_model(source, original, choices, True, data, read_labels)
    samples = list(rewritten.plan.unseen or samples)
    names = bundle.files_of(rewritten, folder, choices.lowering.cache_file)
    feeds = rewritten.found.feeds if rewritten.found else next(Samples.choices(original)).usual()

    with staged(folder, names) as staging:
        if plan.builder:
            _log.info("Building the engine with %s", plan.builder)
        engine = build_engine(plan, rewritten.model, staging, feeds)
        _log.info("Comparing results%s", f" on {len(samples)} images" if samples else "")
        verdict = verify_prepared(
            original,
            rewritten.prepared,
            rewritten.found,
            rewritten.model,
            samples,
            open_engine=partial(engine_runner, engine, staging) if engine.runs_here else None,
            progress=progress,
            labels=truth,
            settings=settings,
            files=(source.name, "model.onnx", engine.file or ""),
        )
        result = Conversion(rewritten, engine, verdict, folder)
        bundle.write(result, staging, names)
    return result


def _read(model: StrPath, choices: Choices) -> onnx.ModelProto:
    original = read_model(Path(model))
    return resolve_preprocessing(original, choices.preprocessing).applied_to(original)


def _samples_if_given(model: onnx.ModelProto, place: StrPath | None) -> list[Sample] | None:
    return None if place is None else checked_samples(model, place)


def _files_read(
    model: Path, calibration: StrPath | None, *places: StrPath | None
) -> Iterator[Path]:
    yield from model_files(model)
    yield from [Path(calibration)] if calibration else []
    for place in filter(None, places):
        yield from sample_files(Path(place))
