"""The command `build`: makes the engine of a converted folder on this machine, and verifies it."""

from __future__ import annotations

import inspect
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxforge._util.spelling import checks_keywords
from boxforge.artifact.manifest import (
    MANIFEST_FILE,
    damage_named,
    is_as_recorded,
    profile_in,
    read_manifest,
)
from boxforge.artifact.model import op_nodes
from boxforge.artifact.profiles import Profile, check_holds_image
from boxforge.commands import bundle as portable
from boxforge.commands import convert_folder as bundle
from boxforge.commands.output_folder import OutputFolder
from boxforge.engine import Engine, EnginePlan, build_engine, plan_engine
from boxforge.engine.builder_process import BuildProgress
from boxforge.engine.options import BuildOptions
from boxforge.engine.plan import ENGINE_FILES, STANDARD
from boxforge.engine.targets import target_named
from boxforge.errors import BoxforgeError, InputError, MissingCapabilityError
from boxforge.feeding import checked_samples
from boxforge.feeding.input_files import settings_files
from boxforge.files.writing import StrPath, check_output, check_outputs, sha256_of, staged
from boxforge.graph.io.saving import data_name
from boxforge.models import ImageInput, read_model, sample_feeds
from boxforge.ops.registry import OpPaths, takes_ops, user_ops_in
from boxforge.report import html_page
from boxforge.results import Section, verdict_sections
from boxforge.verify import Progress, Settings, Verdict, files_read, verify_files
from boxforge.verify.interface import check_same_input
from boxforge.verify.sides import is_results

REPORTS = ("engine-report.json", "engine-report.html")
_WRITTEN = (*bundle.ENGINE_PARTS, *REPORTS, MANIFEST_FILE)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    engine: Engine
    #: None for an engine that cannot run here.
    verdict: Verdict | None
    #: Where its files are: a subfolder of the one given, if it failed and that had passed.
    folder: Path
    #: Whether the model passed its checks when it was converted.
    model_passed: bool

    @property
    def failures(self) -> list[str]:
        converted = ["the model failed its checks in `convert`: see report.html"]
        own = [*filter(None, [self.engine.error]), *(self.verdict.failures if self.verdict else [])]
        if self.verdict and not (own or self.verdict.engine_ran):
            own.append("the engine was not run: give --images with tensors of shapes that it takes")
        return own + converted * (not self.model_passed)

    @property
    def passed(self) -> bool:
        return not self.failures

    def sections(self) -> list[Section]:
        compared = verdict_sections(self.verdict) if self.verdict else []
        return [("Engine", list(self.engine.notes)), *compared]


@checks_keywords(*inspect.signature(BuildOptions.checked).parameters)
@takes_ops
def build(
    folder: StrPath,
    images: StrPath | None = None,
    *,
    original: StrPath | None = None,
    target: str | None = None,
    require_plugin: bool = False,
    tolerance: str | Sequence[str] | Mapping[str, float] | None = None,
    progress: Progress | None = None,
    build_progress: BuildProgress | None = None,
    ops: OpPaths = None,
    force: bool = False,
    **build_options: Any,
) -> Build:
    """Adds the engine to a `folder` that `convert` wrote.

    The target and `build_options`, those of `BuildOptions.checked`, default to what `convert` was
    given. The engine is held to the bundle's reference results. On other `images` it is held to
    the `original`, or else to the converted model. With `force`, it replaces files that boxforge
    did not write.
    """
    folder, settings = Path(folder), Settings.checked(tolerance)
    options = BuildOptions.checked(**build_options, force=force)
    manifest = read_manifest(folder)
    check_output(folder, is_folder=True)
    _check_is_whole(folder, manifest)
    model = read_model(folder / "model.onnx")
    with damage_named(folder):
        target, options, profile = _as_converted(manifest, model, target, options)
        model_passed = manifest.get("model_passed", manifest["passed"]) is True
    check_holds_image(profile, ImageInput.find(model))
    plan = _plan(target, require_plugin, options)
    _check_has_ops(folder, model, plan)
    names = _files_to_replace(folder, manifest, plan)
    inputs = [*files_read([Path(original)] if original else [], images), *settings_files()]
    _check_outputs(earlier := OutputFolder(folder, manifest), plan, options, inputs)
    result: Build

    def settle() -> None:
        nonlocal result
        _check_is_as_read(folder, manifest)
        if earlier.must_outlive(result.passed, result.model_passed):
            _make_whole(staging, earlier)
            aside, names[:] = earlier.set_aside(staging, inputs)
            result = replace(result, folder=aside)
        elif not force:
            earlier.check_replaceable(names)

    with staged(folder, names, settle) as staging:
        reference, images = _reference(folder, manifest, original, images, staging)
        if plan.builder == STANDARD:
            _check_can_verify(model, manifest, reference, images)
        _log.info("Building the engine with %s", plan.builder)
        engine = build_engine(
            plan, model, staging, options=options, profile=profile, earlier=folder,
            progress=build_progress,
        )  # fmt: skip
        if not engine.file:
            raise (
                BoxforgeError(engine.error)
                if engine.error
                else MissingCapabilityError(*engine.notes)
            )
        result = Build(engine, None, folder, model_passed)
        _write_manifest(manifest, result, staging)
        if engine.runs_here:
            _log.info("Comparing the engine with %s", reference.name)
            result = _verified(result, staging, reference, images, settings, progress)
            _write_manifest(manifest, result, staging)
        names[:0] = [one for one in _WRITTEN if one not in names and (staging / one).exists()]
    return result


def _verified(
    built: Build,
    staging: Path,
    reference: Path,
    images: StrPath | None,
    settings: Settings,
    progress: Progress | None,
) -> Build:
    """An engine takes long to build, so it is kept, as failed, whatever goes wrong here."""
    (staging / "model.onnx").symlink_to((built.folder / "model.onnx").absolute())
    sides = reference, staging / str(built.engine.file)
    try:
        verdict = verify_files(*sides, images, None, progress, None, None, settings)[1]
    except BoxforgeError as error:
        return replace(built, engine=replace(built.engine, error=f"it was not verified: {error}"))
    result = replace(built, verdict=verdict)
    _write_reports(result, verdict, staging)
    return result


def _files_to_replace(folder: Path, manifest: Mapping[str, Any], plan: EnginePlan) -> list[str]:
    """Those of an earlier engine."""
    earlier = OutputFolder(folder, manifest).recorded_files()
    recorded = [name for name in earlier if name in _WRITTEN]
    if plan.builder != STANDARD and ENGINE_FILES[STANDARD] in recorded:
        raise InputError(
            f"{folder} holds an engine for {manifest['engine'].get('gpus')}, which one of "
            "TensorRT-RTX would replace: build in a copy of the folder"
        )
    return [*recorded, MANIFEST_FILE]


def _check_outputs(
    folder: OutputFolder, plan: EnginePlan, options: BuildOptions, inputs: Sequence[Path]
) -> None:
    read = [folder.path / name for name in folder.manifest["files"] if name not in _WRITTEN]
    written = [*(folder.path / name for name in _WRITTEN), *filter(None, [options.timing_cache])]
    check_outputs(written, lambda: [*read, *inputs])
    options.check_timing_cache()
    if not options.force:
        engine_parts = filter(None, [ENGINE_FILES[str(plan.builder)], plan.library_file])
        folder.check_replaceable([*engine_parts, *REPORTS])


def _make_whole(staging: Path, earlier: OutputFolder) -> None:
    """Adds the model and the rest, so that a failed build is a folder that every command takes."""
    (staging / "model.onnx").unlink(missing_ok=True)  # The link that verifying needed.
    for name in earlier.recorded_files():
        if name not in _WRITTEN:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(earlier.path / name, staging / name)


def _check_is_as_read(folder: Path, manifest: Mapping[str, Any]) -> None:
    """Or the engine would land beside another model."""
    if read_manifest(folder) != manifest:
        raise InputError(f"another run wrote {folder} during the build: build again")


def _check_has_ops(folder: Path, model: onnx.ModelProto, plan: EnginePlan) -> None:
    absent, copies = (
        [name for name, op in user_ops_in(model).items() if not op],
        folder / portable.OPS,
    )
    if absent and plan.adapter:
        hint = f", such as the bundle's copy, {copies}" * copies.is_dir()
        raise InputError(f"the model holds your op {absent[0]}: give it with --ops{hint}")


def _check_can_verify(
    model: onnx.ModelProto, manifest: Mapping[str, Any], reference: Path, images: StrPath | None
) -> None:
    checked_samples(model, images)
    if not is_results(reference):
        check_same_input(ImageInput.find(model), other := read_model(reference))
        if op_nodes(other) and "num_dets" not in manifest["outputs"]:
            raise InputError("only the original can judge this engine: name it with --original")


def _check_is_whole(folder: Path, manifest: Mapping[str, Any]) -> None:
    read: tuple[str, ...] = ("model.onnx", portable.REFERENCE, portable.ORIGINAL, portable.SAMPLES)
    read += (bundle.DATA_FILE, data_name(portable.ORIGINAL))
    for name in ["model.onnx", *(one for one in manifest["files"] if one.split("/")[0] in read)]:
        if not is_as_recorded(folder, name, manifest):
            state = "has changed" if (folder / name).exists() else "is missing"
            raise InputError(f"{folder / name} {state}: copy the folder again, or convert again")


def _as_converted(
    manifest: Mapping[str, Any], model: onnx.ModelProto, target: str | None, options: BuildOptions
) -> tuple[str, BuildOptions, Profile]:
    """Fills in what the user left open."""
    before, own = manifest["engine"], target_named(manifest.get("target", {}).get("name", "local"))
    stored = BuildOptions.checked(
        workspace=before["workspace"] if before.get("workspace_asked") else None,
        optimization_level=before.get("optimization_level"),
        version_compatible=before.get("version_compatible") is True,
    )
    left_open = [name for name, value in vars(options).items() if value is None]
    options = replace(options, **{name: getattr(stored, name) for name in left_open})
    feeds, profile = sample_feeds(model, ImageInput.find(model)), profile_in(manifest)
    if options.shapes or profile.keys() != feeds.keys():
        if not ImageInput.find(model):  # Its usual shapes are known only from the manifest.
            feeds |= {name: np.broadcast_to(0, one.opt) for name, one in profile.items()}
            if before["input_shape"]:
                main = max(feeds, key=lambda name: (feeds[name].ndim, feeds[name].size))
                feeds[main] = np.broadcast_to(0, before["input_shape"])
        profile = options.shapes.profile_for(model, feeds, profile)
    return target or own.name, options, profile


def _plan(target: str, require_plugin: bool, options: BuildOptions) -> EnginePlan:
    plan = plan_engine(target, require_plugin, bool(options.version_compatible))
    if plan.is_for_elsewhere:
        raise MissingCapabilityError(
            f"the engine is to be built on {plan.target.description}, but {plan.obstacle}. "
            "For this machine's best engine, give --target local"
        )
    if not plan.builder:
        raise MissingCapabilityError(f"cannot build an engine: {plan.obstacle}. {plan.advice()}")
    return plan


def _reference(
    folder: Path,
    manifest: Mapping[str, Any],
    original: StrPath | None,
    images: StrPath | None,
    scratch: Path,
) -> tuple[Path, StrPath | None]:
    """What to hold the engine to, and on what. Saved results only know the bundle's images."""
    usable = [portable.ORIGINAL, *[portable.REFERENCE] * (images is None)]
    name = next((one for one in usable if one in manifest["files"]), "model.onnx")
    if images is None:  # Only those that the manifest lists: a stray one has no results.
        for sample in (one for one in manifest["files"] if one.startswith(f"{portable.SAMPLES}/")):
            (scratch / sample).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / sample, scratch / sample)
            images = scratch / portable.SAMPLES
    return folder / name if original is None else Path(original), images


def _engine_entry(result: Build) -> dict[str, Any]:
    return asdict(result.engine) | {"ran": bool(result.verdict and result.verdict.engine_ran)}


def _write_reports(result: Build, verdict: Verdict, folder: Path) -> None:
    outcome = {"passed": result.passed, "failures": result.failures}
    report = verdict.to_json() | outcome | {"engine": _engine_entry(result)}
    page = html_page(str(result.engine.file), verdict, result.sections(), report)
    (folder / REPORTS[0]).write_bytes(bundle.json_bytes(report))
    (folder / REPORTS[1]).write_text(page, encoding="utf-8", errors="replace")


def _write_manifest(before: Mapping[str, Any], result: Build, folder: Path) -> None:
    files = {name: one for name, one in before["files"].items() if name not in _WRITTEN}
    files |= {name: sha256_of(folder / name) for name in _WRITTEN[:-1] if (folder / name).exists()}
    changes = {
        "files": files,
        "engine": _engine_entry(result),
        "passed": result.passed,
        "model_passed": result.model_passed,
        "failures": result.failures,
    }
    (folder / MANIFEST_FILE).write_bytes(bundle.json_bytes({**before, **changes}))
