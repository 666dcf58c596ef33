"""From two models as they are stored to a verdict."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from boxforge._util.spelling import checks_keywords
from boxforge.artifact.model import Record
from boxforge.artifact.profiles import Profile
from boxforge.engine.stored import is_engine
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
from boxforge.feeding.input_files import label_files, settings_files
from boxforge.files.writing import StrPath, check_outputs
from boxforge.graph.io.provenance import Kind, check_named_output
from boxforge.graph_rewrite import Prepared, Recognition, prepare, recognise
from boxforge.graph_rewrite.detector.heads.spec import load_head_spec
from boxforge.graph_rewrite.prepare import find_detector
from boxforge.models import class_names, model_files
from boxforge.ops.registry import OpPaths, takes_ops
from boxforge.ops.user_nodes import user_nodes
from boxforge.verify.accuracy import labels_for
from boxforge.verify.no_detector import verify_tensors
from boxforge.verify.pairing import Given, paired
from boxforge.verify.run import Progress, Run, verify_models
from boxforge.verify.settings import Settings
from boxforge.verify.sides import is_results
from boxforge.verify.verdict import Verdict

_PREPARED = {
    "widen_fp16": ", widened to FP32",
    "dequantise": ", dequantised",
    "lower_foreign_nms": ", with our ONNX function for its custom NMS node",
}


@checks_keywords(*inspect.signature(Settings.checked).parameters)
@takes_ops
def verify(
    original: StrPath,
    converted: StrPath | None = None,
    images: StrPath | None = None,
    *,
    preprocessing: PreprocessingLike = None,
    progress: Progress | None = None,
    labels: StrPath | None = None,
    head: StrPath | None = None,
    ops: OpPaths = None,
    force: bool = False,
    **settings: Any,
) -> Verdict:
    """Compares two sides on the images or tensor files in a folder, if they take any.

    A side is an original, a converted model, an engine or saved results. The first is the
    reference, unless only the second is an original. With no second, it is only run and saved.
    `settings` are those of `Settings.checked`. With `force`, saved results may replace any file.
    """
    arguments = original, converted, images, preprocessing, progress, labels, head
    checked = Settings.checked(**settings)
    sides = [Path(side) for side in (original, converted) if side]
    for path in filter(None, [checked.save_reference, checked.save_results]):
        inputs = all_inputs(sides, images, labels, head, preprocessing)
        check_named_output(path, Kind.SAVED_RESULTS, inputs, force)
    return verify_files(*arguments, checked)[1]


def verify_files(
    original: StrPath,
    converted: StrPath | None,
    images: StrPath | None,
    preprocessing: PreprocessingLike,
    progress: Progress | None,
    labels: StrPath | None,
    head: StrPath | None,
    settings: Settings,
) -> tuple[Resolved, Verdict]:
    """The same, with the preprocessing that was settled on."""
    paths = [Path(one) for one in (original, converted) if one is not None]
    if converted is None:
        settings = _for_one_side(settings)
    saves = list(filter(None, [settings.save_reference, settings.save_results]))
    check_outputs(saves, lambda: all_inputs(paths, images, labels, head, preprocessing))
    given = sorted(map(Given.at, paths), key=lambda one: not one.is_original)
    if settings.layers and not (len(given) == 2 and all(one.is_model for one in given)):
        raise InputError("--layers needs two ONNX models: an engine or saved results show no layer")
    spec = load_head_spec(str(head)) if head else None
    kinds, engine = [(one.is_original, one.is_model) for one in given], given[-1].engine
    # An engine that gives no detections is one more way to run the model beside it.
    is_plain_engine = engine and not engine.rules and engine.model.graph.node
    if kinds == [(True, True), (False, not is_plain_engine)]:
        source, result = (one.model for one in given)
        record = Record.of(result)
        resolved = resolve_preprocessing(source, preprocessing, record)
        source = resolved.applied_to(source)
        samples = checked_samples(source, images)
        prepared = prepare(source, spec or record.head_spec, record.dequantised)
        found = find_detector(prepared, bool(user_nodes(result)))[0]
        count = found.class_count if found else None
        return resolved, verify_prepared(
            source, prepared, found, result, samples, preprocessing=resolved.spec,
            progress=progress, settings=settings, files=[one.path.name for one in given],
            labels=None if labels is None else labels_for(labels, source, count, samples),
            open_engine=engine.runner if engine else None, profile=engine.profile if engine else {},
        )  # fmt: skip

    sides = paired(given, images, preprocessing, spec, settings)
    truth, feeder = None, sides.feeder
    if labels is not None:
        named = max((one.model for one in given), key=lambda model: len(class_names(model)))
        counts = [one.facts.class_count for one in sides.sources] + [len(class_names(named))]
        samples = feeder.samples if isinstance(feeder, ImageFeeder) else []
        truth = labels_for(labels, named, next(filter(None, counts), None), samples)
    run = Run(sides.sources[0], sides.sources[1:], feeder, settings, truth, sides.record)
    run.verdict.wrong_attributes += sides.clashes
    verdict = run.to_the_end(progress)
    if sides.prepared:
        verdict = _with_what_both_share(verdict, sides.prepared, sides.found)
    return sides.resolved, verdict


def _for_one_side(settings: Settings) -> Settings:
    if bool(settings.save_reference) == bool(settings.save_results):
        raise InputError("give a second side to compare with, or --save-results FILE")
    saved = settings.save_reference or settings.save_results
    return replace(settings, save_reference=saved, save_results=None)


def all_inputs(
    sides: Sequence[Path], images: StrPath | None, labels: StrPath | None, *settings: object
) -> Iterator[Path]:
    yield from files_read(sides, images, labels)
    yield from label_files(labels, images)
    yield from settings_files(*settings)


def files_read(sides: Sequence[Path], *places: StrPath | None) -> Iterator[Path]:
    for path in sides:
        if is_engine(path):
            yield from [path, *path.parent.glob("model.onnx*"), *path.parent.glob("manifest.json")]
            yield from path.parent.glob("libboxforge_*.so")
        else:
            yield from [path] if is_results(path) else model_files(path)
    for place in filter(None, places):
        yield from Path(place).rglob("*") if Path(place).is_dir() else [Path(place)]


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
    settings: Settings | None = None,
    files: Sequence[str] = ("", "", ""),
    profile: Profile | None = None,
) -> Verdict:
    record, settings = Record.of(converted), settings or Settings()
    resolved = resolve_preprocessing(prepared.model, preprocessing, record)
    if not found:
        arguments = prepared.model, converted, images, resolved.spec, settings
        verdict = verify_tensors(*arguments, open_engine, profile)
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
        settings=settings,
        files=files,
        profile=profile,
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
