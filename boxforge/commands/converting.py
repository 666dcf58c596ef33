"""The steps of `convert`: check, rewrite, build or bundle, verify, write."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx

from boxforge.artifact.model import default_thresholds
from boxforge.artifact.profiles import Profile, check_holds_image, image_sizes
from boxforge.calib.int8.cache import CALIBRATION_FILE
from boxforge.calib.options import Data
from boxforge.commands import bundle as portable
from boxforge.commands import convert_folder as bundle
from boxforge.commands.output_folder import OutputFolder, files_in
from boxforge.commands.rewriting import Choices, files_read, rewrite_model, samples_if_given
from boxforge.engine import EnginePlan, build_engine, engine_runner, plan_engine
from boxforge.engine.options import BuildOptions
from boxforge.evaluation import Labels
from boxforge.feeding import Request, Sample, checked_samples, resolve_preprocessing
from boxforge.feeding.input_files import label_files
from boxforge.feeding.request import Source
from boxforge.files.basics import real_path
from boxforge.files.writing import StrPath, check_output, check_outputs, sha256_of, staged
from boxforge.graph.io.saving import embed_if_it_fits
from boxforge.graph.io.weights import is_large
from boxforge.graph_rewrite import Recognition
from boxforge.graph_rewrite.detector.samples import Samples
from boxforge.models import ImageInput, read_model, sample_feeds
from boxforge.results import Conversion, Rewrite
from boxforge.verify import Progress, Settings, labels_for, verify_prepared

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    source: Path
    images: StrPath | None
    folder: Path
    choices: Choices
    building: BuildOptions
    settings: Settings
    target: str
    require_plugin: bool
    calibration: StrPath | None
    calib_images: StrPath | None
    labels: StrPath | None
    progress: Progress | None
    build_progress: Progress | None
    force: bool


def convert(job: Job) -> Conversion:
    _check_outputs(job)
    original, choices = _fed_within_the_profile(read_model(job.source), job)
    samples = checked_samples(original, job.images)
    plan = plan_engine(job.target, job.require_plugin, bool(job.building.version_compatible))
    if not job.force:
        OutputFolder.at(job.folder).check_replaceable(_entries(job, plan, original))
    truth = None

    def read_labels(found: Recognition | None) -> None:
        nonlocal truth
        count = found.class_count if found else None
        truth = None if job.labels is None else labels_for(job.labels, original, count, samples)

    data = Data(samples, samples_if_given(original, job.calib_images), job.progress)
    choices = replace(choices, raises_limits=True)
    rewritten = rewrite_model(job.source, original, choices, True, data, read_labels)
    names = list(bundle.files_of(rewritten, job.folder, choices.lowering.cache_file))
    result: Conversion

    def settle() -> None:
        nonlocal result
        result = _settled(result, names, job, staging)

    with staged(job.folder, names, settle) as staging:
        unseen = list(rewritten.plan.unseen or samples)
        result = _built_and_verified(job, plan, original, rewritten, unseen, truth, staging)
        bundle.write(result, staging, names)
    embed_if_it_fits(rewritten.model)
    return result


def _settled(result: Conversion, names: list[str], job: Job, staging: Path) -> Conversion:
    """Sets `names` to what is replaced and removed. Another run may have written the folder."""
    folder = OutputFolder.at(job.folder)
    inputs = {real_path(path) for path in _inputs(job, job.calibration)}
    if folder.must_outlive(result.passed, result.model_passed):
        aside, names[:] = folder.set_aside(staging, inputs)
        return replace(result, folder=aside)

    written, recorded = files_in(staging), folder.recorded_files()
    stale = set(recorded) - {CALIBRATION_FILE, *bundle.FILES}
    # A library that `build-plugin` put beside an engine is not this command's to remove.
    kept = set(bundle.LIBRARIES).difference(recorded, written)
    for name in {*written, *stale}:
        if real_path(path := job.folder / name) in inputs:
            if name not in written:
                kept.add(name)
            elif sha256_of(path) != sha256_of(staging / name):
                check_output(path, [path])
    names[:0] = sorted({*stale, *written} - set(names))
    names[:] = [name for name in names if name not in kept]
    if not job.force:
        folder.check_replaceable(names)
    return result


def _inputs(job: Job, calibration: StrPath | None) -> Iterator[Path]:
    yield from job.choices.files
    yield from files_read(job.source, calibration, job.images, job.calib_images)
    yield from label_files(job.labels, job.images)


def _check_outputs(job: Job) -> None:
    check_output(job.folder, is_folder=True)
    written = [job.folder / name for name in bundle.FILES]
    written += filter(None, [job.building.timing_cache])
    check_outputs(written, lambda: _inputs(job, job.calibration))
    if job.choices.precision == "int8":
        check_output(job.folder / CALIBRATION_FILE, _inputs(job, None))
    job.building.check_timing_cache()


def _entries(job: Job, plan: EnginePlan, original: onnx.ModelProto) -> Iterator[str]:
    """What the run may replace or remove. No engine may stay beside another model."""
    yield from (name for name in bundle.FILES if name not in bundle.LIBRARIES)
    if plan.library_file:
        yield plan.library_file
    if plan.is_for_elsewhere:
        yield from portable.ENTRIES
    if is_large(original.graph):
        yield bundle.DATA_FILE
    read, own = job.choices.lowering.cache_file, job.folder / CALIBRATION_FILE
    if job.choices.precision == "int8" and not (read and real_path(read) == real_path(own)):
        yield CALIBRATION_FILE


def _fed_within_the_profile(model: onnx.ModelProto, job: Job) -> tuple[onnx.ModelProto, Choices]:
    """Unless the user names a size, a dynamic model is checked at the one it is tuned for."""
    choices, shapes = job.choices, job.building.shapes
    fed = resolve_preprocessing(model, choices.preprocessing).applied_to(model)
    if not shapes or not (image := ImageInput.find(fed)):
        return fed, choices
    profile = shapes.profile_for(fed, sample_feeds(fed, image))
    size = [profile[image.name].opt[axis] for axis in image.size_axes]
    if size != list(image.shape[2:]):
        sources = Request.of(choices.preprocessing).sources
        own, inherited = ([n for n in sources if n.is_inherited == which] for which in (0, 1))
        request = Request((*own, Source("from the engine's shapes", {"size": size}), *inherited))
        choices = replace(choices, preprocessing=request)
        fed = resolve_preprocessing(model, request).applied_to(model)
    check_holds_image(profile, ImageInput.find(fed))
    return fed, choices


def _built_and_verified(
    job: Job,
    plan: EnginePlan,
    original: onnx.ModelProto,
    rewritten: Rewrite,
    samples: Sequence[Sample],
    truth: Labels | None,
    staging: Path,
) -> Conversion:
    model, found = rewritten.model, rewritten.found
    feeds = found.feeds if found else next(Samples.choices(original)).usual()
    profile = job.building.shapes.profile_for(model, {**default_thresholds(model), **feeds})
    if plan.builder:
        _log.info("Building the engine with %s", plan.builder)
    engine = build_engine(
        plan, model, staging, options=job.building, profile=profile, earlier=job.folder,
        progress=job.build_progress,
    )  # fmt: skip
    settings = _with_the_profiles_sizes(job.settings, profile, rewritten, samples)
    if plan.is_for_elsewhere and portable.can_save_reference(rewritten, samples):
        settings = replace(settings, save_reference=staging / portable.REFERENCE)
    _log.info("Comparing results%s", f" on {len(samples)} images" if samples else "")
    verdict = verify_prepared(
        original, rewritten.prepared, found, model, samples,
        open_engine=partial(engine_runner, engine, staging) if engine.runs_here else None,
        progress=job.progress, labels=truth, settings=settings, profile=profile,
        files=(job.source.name, "model.onnx", engine.file or ""),
    )  # fmt: skip
    if plan.is_for_elsewhere:
        engine = portable.add_bundle(staging, plan.target, engine, model, original, samples)
    return Conversion(rewritten, engine, verdict, job.folder, plan.target)


def _with_the_profiles_sizes(
    settings: Settings, profile: Profile, rewritten: Rewrite, samples: Sequence[Sample]
) -> Settings:
    """A size that the model cannot run at is better found here than by a builder elsewhere."""
    if not rewritten.found or not samples or samples[0].columns:
        return settings
    sizes = image_sizes(profile, rewritten.found.image)
    return replace(settings, sizes=tuple((height, width) for height, width in sizes))
