"""Adds a model to a Triton model repository."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from boxforge._util.spelling import checks_keywords
from boxforge.artifact.folder import MANIFEST_FILE
from boxforge.errors import InputError
from boxforge.files.writing import StrPath, check_output
from boxforge.native.plugin import PLUGIN_FILE
from boxforge.preprocessing import check_integer
from boxforge.serving.destination import (
    RECORD_FILE,
    Content,
    Destination,
    Export,
    ExportedModel,
    sha256,
)
from boxforge.serving.labels import LABELS_FILE, labels_file
from boxforge.serving.source import ServedFolder
from boxforge.serving.triton_config import batch_limit, config_text

CONFIG_FILE = "config.pbtxt"
#: A name is also a folder, a part of a URL and a label of metrics.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}")


@checks_keywords()
def export_triton(
    folder: StrPath,
    output: StrPath,
    *,
    name: str | None = None,
    model_version: int = 1,
    instances: int = 1,
    gpus: Sequence[int] | None = None,
    max_batch_size: int | None = None,
    queue_delay_us: int = 0,
    force: bool = False,
) -> Export:
    """Writes the model in `folder` into the repository `output`, beside any that are there.

    It runs `instances` copies on each of `gpus`, or else on every GPU.
    With `force`, it takes a folder that failed its checks, and replaces files that are not ours.
    """
    source, repository = ServedFolder.at(Path(folder), force), Path(output)
    check_output(repository, is_folder=True)
    if (repository / CONFIG_FILE).exists() or (repository / MANIFEST_FILE).exists():
        raise InputError(f"{repository} holds one model: give a repository, with a folder for each")
    if ";" in str(repository.absolute()):
        raise InputError(f"Triton splits the plugin's path at ';', so it cannot be in {repository}")
    destination = _destination(source, repository, name, force)
    plan = f"{check_integer('model_version', model_version, 1, 2**63 - 1)}/model.plan"
    check_integer("queue_delay_us", queue_delay_us, 0, 2**63 - 1)
    batch, warnings = _batch(source, max_batch_size, queue_delay_us)
    model = destination.folder
    config = config_text(source, model.name, batch, queue_delay_us, instances, gpus or ()).encode()

    files: dict[str, Content] = {}
    if source.plugin:
        files[PLUGIN_FILE] = source.plugin
    if source.engine:
        files[plan] = source.engine
    else:
        destination.refuse_to_strand(plan)
    if source.classes:
        files[LABELS_FILE], renamed = labels_file(source.classes)
        warnings += renamed
    files[CONFIG_FILE] = config

    others = _other_versions(model, model_version)
    warnings += _version_warnings(model, model_version, others, config)
    # Other versions stay servable, so what they need of the server stays too.
    earlier = destination.model if others and destination.model else ExportedModel("")
    needs_plugin = source.needs_plugin or bool(earlier.needs_plugin)
    version_compatible = source.version_compatible or bool(earlier.version_compatible)
    stale = [LABELS_FILE] if needs_plugin else [LABELS_FILE, PLUGIN_FILE]
    exported = ExportedModel(source.original.sha256, needs_plugin, version_compatible)
    destination.write(files, exported, stale)
    (model / plan).parent.mkdir(exist_ok=True)
    command, conflicts = _server_line(repository, model)
    missing = source.missing(model / plan, model / PLUGIN_FILE)
    if missing and any(path.is_dir() and path != model for path in repository.iterdir()):
        warnings.append(
            "Until this model is whole, Triton stops at its start and serves no other either, "
            "unless it gets --exit-on-error=false"
        )
    said = (*source.warnings, *warnings, *conflicts)
    return Export(model, tuple(files), tuple(missing), said, (command,))


def _destination(
    source: ServedFolder, repository: Path, name: str | None, force: bool
) -> Destination:
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", Path(source.original.file).stem).strip("_.-")
    chosen = (stem[:200] or "model") if name is None else name
    if not _NAME.fullmatch(chosen):
        raise InputError(
            f"a model cannot be named {chosen!r}: use up to 200 ASCII letters, digits, '_', "
            "and after the first also '.' and '-'"
        )
    check_output(repository / chosen, is_folder=True)
    destination = Destination.at(repository / chosen, force)
    if force:
        return destination
    folder, earlier = destination.folder, destination.model
    if earlier is None and folder.exists() and any(folder.iterdir()):
        raise InputError(
            f"{folder} is a model that boxforge did not write: choose another --name, "
            "or give --force"
        )
    # Many originals are called best.onnx.
    if name is None and earlier and earlier.source_sha256 != source.original.sha256:
        raise InputError(
            f"{folder} is from another {source.original.file}: choose a --name, "
            f"or give --name {chosen} to replace it"
        )
    return destination


def _batch(source: ServedFolder, wanted: int | None, queue_delay_us: int) -> tuple[int, list[str]]:
    limit, obstacle = batch_limit(source)
    if obstacle and (wanted or queue_delay_us):
        raise InputError(f"Triton cannot batch requests to this model: {obstacle}")
    if obstacle:
        return 0, [f"Triton will not batch requests, as {obstacle}"]
    return limit if wanted is None else check_integer("max_batch_size", wanted, 0, limit), []


def _other_versions(model: Path, version: int) -> list[int]:
    names = [plan.parent.name for plan in model.glob("*/model.plan")]
    return sorted({int(name) for name in names if re.fullmatch("[1-9][0-9]*", name)} - {version})


def _version_warnings(model: Path, version: int, others: list[int], config: bytes) -> list[str]:
    warnings, file = [], model / CONFIG_FILE
    if others and others[-1] > version:
        warnings.append(f"Triton serves the highest version, which is {others[-1]}, not {version}")
    if others and file.is_file() and file.read_bytes() != config:
        listed = ", ".join(map(str, others))
        warnings.append(f"{CONFIG_FILE} has changed, and it also applies to version {listed}")
    return warnings


def _server_line(repository: Path, model: Path) -> tuple[str, list[str]]:
    """The backend's options hold for the whole server, so they cover every exported model."""
    plugins, version_compatible = [], False
    others = sorted({record.parent for record in repository.glob(f"*/{RECORD_FILE}")} - {model})
    for folder in (model, *others):
        with contextlib.suppress(InputError):  # Another model's damage is no reason to fail.
            exported = Destination.at(folder).model
            version_compatible |= bool(exported and exported.version_compatible)
            if exported and exported.needs_plugin:
                plugins.append((folder / PLUGIN_FILE).absolute())
    present = [plugin for plugin in plugins if plugin.is_file()]
    words, warnings = ["tritonserver", f"--model-repository={repository.absolute()}"], []
    if plugins:
        words.append(f"--backend-config=tensorrt,plugins={(present or plugins)[0]}")
    if version_compatible:
        words.append("--backend-config=tensorrt,version-compatible=true")
    if len(set(map(sha256, present))) > 1:
        warnings.append(
            "The models have different builds of the plugin, and a server registers one. "
            f"The line below takes {present[0]}: it must be the newest, and built for every GPU"
        )
    return shlex.join(words), warnings
