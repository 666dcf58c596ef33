"""What a folder needs, beyond the usual files, to be finished and verified on another machine."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from boxforge.artifact.model import Record
from boxforge.commands.output_folder import files_in
from boxforge.engine import Engine, by_hand
from boxforge.engine.build import dynamic_inputs
from boxforge.engine.parser_rules import parser_warnings
from boxforge.engine.targets import Target
from boxforge.errors import InputError
from boxforge.feeding import Sample
from boxforge.feeding.tensor_files import TensorReader
from boxforge.files.finding import BUNDLED_SAMPLES
from boxforge.graph.io.saving import data_name, save_model
from boxforge.native.cache import SOURCES
from boxforge.native.user_sources import generated_sources, included_files, write_sources
from boxforge.ops import Op
from boxforge.ops.nodes import without_functions
from boxforge.ops.registry import DECLARATION_FILE, load_ops, modules_beside, user_ops, user_ops_in
from boxforge.results import Rewrite
from boxforge.verify.sides import SavedSource

REFERENCE, ORIGINAL, SAMPLES = "reference.zip", "original.onnx", BUNDLED_SAMPLES
OPS = "ops"
#: The files and folders that only a bundle has.
ENTRIES = (
    OPS,
    *(f"{by_hand.PLUGIN_SOURCES}/{name}" for name in files_in(SOURCES)),
    by_hand.PLUGIN_MODEL,
    data_name(by_hand.PLUGIN_MODEL),
    by_hand.SCRIPT,
    REFERENCE,
    ORIGINAL,
    data_name(ORIGINAL),
    SAMPLES,
)
_MOST_SAMPLES = 32
_LARGEST_DATA_FILE, _MOST_SEARCHED = 16 << 20, 5000
_FORWARDING = """from pathlib import Path

from boxforge.custom import load_ops

globals().update((op.name, op) for op in load_ops(Path(__file__).parent / {name!r}))
"""


def can_save_reference(rewrite: Rewrite, samples: Sequence[Sample]) -> bool:
    """Otherwise only the original itself can judge the engine, and it travels along."""
    return bool(rewrite.found and samples and not Record.of(rewrite.model).keep_outputs)


def add_bundle(
    folder: Path,
    target: Target,
    engine: Engine,
    model: onnx.ModelProto,
    original: onnx.ModelProto,
    samples: Sequence[Sample],
) -> Engine:
    """Fills `folder`, which may hold the reference results. Returns `engine` with more notes."""
    sources = folder / by_hand.PLUGIN_SOURCES
    shutil.copytree(SOURCES, sources, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    (sources / "defaults.cmake").write_text(by_hand.cmake_defaults(target))
    ops = list(filter(None, user_ops_in(model).values()))
    write_sources(generated_sources(ops, with_paths=False), sources / "user_ops")
    about_copies = copy_ops(ops, folder / OPS)
    save_model(without_functions(model), folder / by_hand.PLUGIN_MODEL)
    lines = by_hand.commands(engine, dynamic_inputs(model))
    (folder / by_hand.SCRIPT).write_text(by_hand.script(target, lines), encoding="utf-8")
    (folder / by_hand.SCRIPT).chmod(0o755)

    if (folder / REFERENCE).exists():
        counts = SavedSource(folder / REFERENCE).detection_counts()
        samples = sorted(samples, key=lambda one: -counts[one.digest()])
    else:
        save_model(original, folder / ORIGINAL)
    # From the busiest to the emptiest.
    ranks = np.linspace(0, len(samples) - 1, min(len(samples), _MOST_SAMPLES)).round()
    _copy_samples([samples[int(rank)] for rank in ranks], folder / SAMPLES)

    notes = [*engine.notes, *(f"  {line}" for line in lines)]
    if ops:
        notes.append(f"It holds your ops: give `build` the flag --ops FOLDER/{OPS}.")
    notes += about_copies
    if len(ranks):
        notes.append(f"{SAMPLES} holds copies of {len(ranks)} of your images, to verify on.")
    warnings = parser_warnings(model, target.oldest_tensorrt)
    return replace(engine, notes=(*notes, *(f"It may not build: {one}." for one in warnings)))


def copy_ops(ops: Sequence[Op], folder: Path) -> list[str]:
    """Each declaration, with the files that it uses, laid out as they were. Returns notes."""
    notes = []
    for file in dict.fromkeys(op.declared_in for op in ops if op.declared_in):
        own = [op for op in user_ops().values() if op.declared_in == file]
        files = {file, *modules_beside(file)}
        files.update(one for op in own for one in included_files(Path(str(op.kernel))))
        root = Path(os.path.commonpath([one.parent for one in files]))
        copy = folder / own[0].name
        for source in files:
            (copy / source.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy / source.relative_to(root))
        if file.relative_to(root) != Path(DECLARATION_FILE):
            name = str(file.relative_to(root))
            (copy / DECLARATION_FILE).write_text(_FORWARDING.format(name=name), encoding="utf-8")
        notes += _add_data_files(root, copy)
    return notes


def _add_data_files(root: Path, copy: Path) -> list[str]:
    """Only those that loading the copy asks for, since an op's folder may hold anything."""
    notes: list[str] = []
    while problem := _why_not_loaded(copy):
        wanted = [
            one.relative_to(root)
            for one in itertools.islice(root.rglob("*"), _MOST_SEARCHED)
            if re.search(rf"/{re.escape(str(one.relative_to(root)))}(['\" ]|$)", problem)
            and one.is_file()
            and one.stat().st_size <= _LARGEST_DATA_FILE
            and not (copy / one.relative_to(root)).exists()
        ]
        if not wanted:
            reason = problem.replace(f"{copy.resolve()}{os.sep}", "")
            return [*notes, f"{OPS}/{copy.name} does not load, so add what it lacks: {reason}"]
        name = max(wanted, key=lambda one: len(one.parts))
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / name, copy / name)
        notes.append(f"{OPS}/{copy.name} also holds {name}, which the op reads.")
    return notes


def _why_not_loaded(copy: Path) -> str | None:
    try:
        load_ops(copy)
    except InputError as error:
        return str(error)
    finally:
        for compiled in list(copy.rglob("__pycache__")):
            shutil.rmtree(compiled)
    return None


def _copy_samples(samples: Sequence[Sample], folder: Path) -> None:
    with contextlib.closing(TensorReader()) as reader:
        for number, sample in enumerate(samples):
            name = f"{sample.path.stem}-{sample.index}.npz" if sample.columns else sample.path.name
            path = folder / str(number) / name if (folder / name).exists() else folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if sample.columns:
                np.savez_compressed(path, **sample.tensors(reader))  # type: ignore[arg-type]
            else:
                shutil.copyfile(sample.path, path)
