"""From two models as they are stored to a verdict."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx

from boxforge.calib import precision_of
from boxforge.converted import Record, op_nodes
from boxforge.errors import InputError
from boxforge.evaluation import Labels
from boxforge.feeding import (
    ImageFeeder,
    PreprocessingLike,
    Resolved,
    Sample,
    checked_samples,
    resolve_preprocessing,
)
from boxforge.files import StrPath
from boxforge.graph_rewrite import Prepared, Recognition, prepare, recognise
from boxforge.graph_rewrite.overlaps import compare_on_random_boxes
from boxforge.graph_rewrite.prepare import find_detector
from boxforge.models import open_session, read_model, run_on
from boxforge.ops import ROTATED_IOU
from boxforge.preprocessing import Preprocessing
from boxforge.verify import tensors
from boxforge.verify.accuracy import labels_for
from boxforge.verify.interface import check_is_converted
from boxforge.verify.run import Progress, verify_models
from boxforge.verify.runners import cpu_sides
from boxforge.verify.tolerance import TOLERANCES
from boxforge.verify.verdict import Verdict

_PREPARED = {
    "widen_fp16": ", widened to FP32",
    "dequantise": ", dequantised",
    "lower_foreign_nms": ", with our ONNX function for its custom NMS node",
}


def verify(
    original: StrPath,
    converted: StrPath,
    images: StrPath | None = None,
    *,
    preprocessing: PreprocessingLike = None,
    progress: Progress | None = None,
    labels: StrPath | None = None,
) -> Verdict:
    """Compares two model files on the images or tensor files in a folder, if they take any."""
    return verify_files(original, converted, images, preprocessing, progress, labels)[1]


def verify_files(
    original: StrPath,
    converted: StrPath,
    images: StrPath | None,
    preprocessing: PreprocessingLike,
    progress: Progress | None,
    labels: StrPath | None = None,
) -> tuple[Resolved, Verdict]:
    """The same, with the preprocessing that was settled on."""
    source, result = read_model(Path(original)), read_model(Path(converted))
    check_is_converted(result)
    record = Record.of(result)
    resolved = resolve_preprocessing(source, preprocessing, record)
    source = resolved.applied_to(source)
    samples = checked_samples(source, images)
    prepared = prepare(source, record.head_spec, record.dequantised)
    found = find_detector(prepared)[0]
    return resolved, verify_prepared(
        source, prepared, found, result, samples, preprocessing=resolved.spec, progress=progress,
        labels=None if labels is None else labels_for(labels, source, found, samples),
    )  # fmt: skip


def verify_prepared(
    stored: onnx.ModelProto,
    prepared: Prepared,
    found: Recognition | None,
    converted: onnx.ModelProto,
    images: Sequence[Sample | Path],
    *,
    preprocessing: PreprocessingLike = None,
    open_engine: Callable[[], Any] | None = None,
    progress: Progress | None = None,
    labels: Labels | None = None,
) -> Verdict:
    record = Record.of(converted)
    resolved = resolve_preprocessing(prepared.model, preprocessing, record)
    if not found:
        verdict = _verify_tensors(prepared.model, converted, images, resolved.spec)
        return _with_what_both_share(verdict, prepared, found)
    quantised = None
    if prepared.dequantised:
        with contextlib.suppress(InputError):
            as_stored = prepare(resolved.applied_to(stored), record.head_spec)
            quantised = as_stored.model, recognise(as_stored.model, as_stored.described)
    verdict = verify_models(
        prepared.model,
        found,
        converted,
        images,
        preprocessing=preprocessing,
        quantised=quantised,
        open_engine=open_engine,
        progress=progress,
        labels=labels,
    )
    return _with_what_both_share(verdict, prepared, found)


def _with_what_both_share(
    verdict: Verdict, prepared: Prepared, found: Recognition | None
) -> Verdict:
    verdict.reference += "".join(_PREPARED[name] for name in prepared.passes)
    if prepared.described:
        verdict.reference += ", with the same head spec, which is thus not checked independently"
    elif found and found.assumptions:
        verdict.reference += ", with the same assumptions, which are thus not checked independently"
    return verdict


def _verify_tensors(
    original: onnx.ModelProto,
    converted: onnx.ModelProto,
    images: Sequence[Sample | Path],
    preprocessing: Preprocessing | None,
) -> Verdict:
    """For a model that is no detector. Its engine is not run."""
    precision = precision_of(converted, original)
    verdict = Verdict(precision, None, "the original in onnxruntime", "generated boxes", [], [])
    function, native = cpu_sides(converted)

    def run_native(feeds: Any) -> Any:
        return native.run(function.run(feeds) | feeds)

    with function.runner, native.runner:
        if not images and any(one.op is ROTATED_IOU for one in op_nodes(converted)):
            verdict.tensors = tensors.totals(
                one
                for run in (function.run, run_native)
                for one in compare_on_random_boxes(original, converted, run)
            )
        if not images:
            return verdict
        feeder, session = ImageFeeder(original, images, preprocessing), open_session(original)
        share = TOLERANCES[precision].for_outliers().overlap
        for index in range(len(feeder.names)):
            feeds = feeder.feeds([feeder.item(index)] * feeder.batch)
            sides = [function.run(feeds), run_native(feeds)]
            compared = [
                tensors.compare_tensor(name, due, outputs.get(name), share)
                for name, due in run_on(session, feeds).items()
                for outputs in sides
            ]
            verdict.tensors = tensors.totals(verdict.tensors + compared)
    verdict.images, verdict.preprocessing = len(feeder.names), feeder.description
    return verdict
