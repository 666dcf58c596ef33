"""The steps of `convert`: check, rewrite, build or bundle, verify, write."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx

from boxforge import bundle, portable
from boxforge.calib.cache import CALIBRATION_FILE
from boxforge.calib.options import Data
from boxforge.converted import default_thresholds
from boxforge.disk.basics import real_path
from boxforge.engine import EnginePlan, build_engine, engine_runner, plan_engine
from boxforge.engine.options import BuildOptions
from boxforge.engine.profiles import Profile, check_holds_image, image_sizes
from boxforge.evaluation import Labels
from boxforge.feeding import Request, Sample, checked_samples, resolve_preprocessing
from boxforge.feeding.request import Source
from boxforge.files import StrPath, check_output, check_outputs, sha256_of, staged
from boxforge.graph_rewrite import Recognition
from boxforge.graph_rewrite.samples import Samples
from boxforge.inputs import label_files
from boxforge.models import ImageInput, read_model, sample_feeds
from boxforge.onnx_files.saving import embed_if_it_fits
from boxforge.onnx_files.weights import is_large
from boxforge.results import Conversion, Rewrite
from boxforge.rewriting import Choices, files_read, rewrite_model, samples_if_given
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


def convert(job: Job) -> Conversion:
    _check_outputs(job)
    original, choices = _fed_within_the_profile(read_model(job.source), job)
    samples = checked_samples(original, job.images)
    plan = plan_engine(job.target, job.require_plugin, bool(job.building.version_compatible))
    if plan.is_for_elsewhere:
        bundle.check_replaceable(job.folder, portable.ENTRIES, bundle.earlier_extras(job.folder))
    if is_large(original.graph):
        bundle.check_replaceable(job.folder, [bundle.DATA_FILE], bundle.earlier_extras(job.folder))
    truth = None

    def read_labels(found: Recognition | None) -> None:
        nonlocal truth
        count = found.class_count if found else None
        truth = None if job.labels is None else labels_for(job.labels, original, count, samples)

    data = Data(samples, samples_if_given(original, job.calib_images), job.progress)
    rewritten = rewrite_model(job.source, original, choices, True, data, read_labels)
    names = list(bundle.files_of(rewritten, job.folder, choices.lowering.cache_file))
    with staged(job.folder, names, lambda: _settle(names, job, staging)) as staging:
        unseen = list(rewritten.plan.unseen or samples)
        result = _built_and_verified(job, plan, original, rewritten, unseen, truth, staging)
        bundle.write(result, staging, names)
    embed_if_it_fits(rewritten.model)
    return result


def _settle(names: list[str], job: Job, staging: Path) -> None:
    """What to replace and remove, by the folder as it is now: another run may have written it."""
    inputs = {real_path(one) for one in _inputs(job, job.calibration)}
    written, stale = bundle.files_in(staging), bundle.earlier_extras(job.folder)
    kept = bundle.users_libraries(job.folder).difference(written)
    for name in {*written, *stale}:
        if real_path(path := job.folder / name) in inputs:
            if name not in written:
                kept.add(name)
            elif sha256_of(path) != sha256_of(staging / name):
                check_output(path, [path])
    names[:0] = sorted({*stale, *written} - set(names))
    names[:] = [name for name in names if name not in kept]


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
