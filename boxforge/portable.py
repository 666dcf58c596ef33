"""What a folder needs, beyond the usual files, to be finished and verified on another machine."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from boxforge.converted import Record
from boxforge.engine import Engine, by_hand
from boxforge.engine.build import dynamic_inputs
from boxforge.engine.parser_rules import parser_warnings
from boxforge.engine.targets import Target
from boxforge.feeding import Sample
from boxforge.feeding.tensor_files import TensorReader
from boxforge.native.cache import SOURCES
from boxforge.ops.nodes import without_functions
from boxforge.results import Rewrite
from boxforge.verify.sides import SavedSource

REFERENCE, ORIGINAL, SAMPLES = "reference.zip", "original.onnx", "reference-images"
#: The files and folders that only a bundle has.
ENTRIES = (
    by_hand.PLUGIN_SOURCES,
    by_hand.PLUGIN_MODEL,
    by_hand.SCRIPT,
    REFERENCE,
    ORIGINAL,
    SAMPLES,
)
_MOST_SAMPLES = 32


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
    (folder / by_hand.PLUGIN_MODEL).write_bytes(without_functions(model).SerializeToString())
    lines = by_hand.commands(engine, dynamic_inputs(model))
    (folder / by_hand.SCRIPT).write_text(by_hand.script(target, lines), encoding="utf-8")
    (folder / by_hand.SCRIPT).chmod(0o755)

    if (folder / REFERENCE).exists():
        counts = SavedSource(folder / REFERENCE).detection_counts()
        samples = sorted(samples, key=lambda one: -counts[one.digest()])
    else:
        (folder / ORIGINAL).write_bytes(original.SerializeToString())
    # From the busiest to the emptiest.
    ranks = np.linspace(0, len(samples) - 1, min(len(samples), _MOST_SAMPLES)).round()
    _copy_samples([samples[int(rank)] for rank in ranks], folder / SAMPLES)

    notes = [*engine.notes, *(f"  {line}" for line in lines)]
    if len(ranks):
        notes.append(f"{SAMPLES} holds copies of {len(ranks)} of your images, to verify on.")
    warnings = parser_warnings(model, target.oldest_tensorrt)
    return replace(engine, notes=(*notes, *(f"It may not build: {one}." for one in warnings)))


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
