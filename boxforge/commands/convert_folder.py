"""The files that `convert` leaves. docs/outputs.md describes their formats."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from boxforge import __version__
from boxforge.artifact.manifest import MANIFEST_FORMAT
from boxforge.artifact.model import Record
from boxforge.calib.int8.cache import CALIBRATION_FILE
from boxforge.commands.output_folder import files_in
from boxforge.engine import ENGINE_FILES
from boxforge.files.writing import sha256_of
from boxforge.graph.io.saving import data_name, save_model
from boxforge.models import class_names, declared_shape, element_type
from boxforge.native.cuda import CUDA_FILE
from boxforge.native.plugin import PLUGIN_FILE
from boxforge.ops.registry import user_ops_in
from boxforge.report import html_page
from boxforge.results import Conversion, Rewrite

LIBRARIES = (PLUGIN_FILE, CUDA_FILE)
ENGINE_PARTS = (*ENGINE_FILES.values(), *LIBRARIES)
#: Only a model over 2 GB has it.
DATA_FILE = data_name("model.onnx")
#: The manifest comes last, so its hashes tell a whole folder from an interrupted one.
FILES = ("model.onnx", *ENGINE_PARTS, "report.json", "report.html", "manifest.json")


def files_of(result: Rewrite, folder: Path, read: Path | None) -> tuple[str, ...]:
    """With the calibration, unless that was `read` from its place there.

    Unlike the other files, one that an earlier run left is never removed: it took long to make.
    """
    calibration, path = result.plan.calibration, folder / CALIBRATION_FILE
    if not (calibration and calibration.model) or (read and path.exists() and path.samefile(read)):
        return FILES
    return (CALIBRATION_FILE, *FILES)


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def write(result: Conversion, folder: Path, names: Sequence[str] = FILES) -> None:
    """Adds the model, the reports and the manifest to a folder that may hold the engine."""
    report = result.verdict.to_json() | {
        "passed": result.passed,
        "failures": result.failures,
        "departures": result.rewrite.departures,
        "assumptions": result.rewrite.found.assumptions if result.rewrite.found else [],
        "raised_limits": {limit.rule: limit.to_json() for limit in result.rewrite.raised_limits},
        "pinned_nodes": [asdict(node) for node in result.rewrite.pinned],
        "precision_plan": result.rewrite.plan.to_json(),
        "engine": asdict(result.engine) | {"ran": result.engine_ran},
    }
    if CALIBRATION_FILE in names and (calibration := result.rewrite.plan.calibration):
        (folder / CALIBRATION_FILE).write_bytes(calibration.to_bytes())
    save_model(result.rewrite.model, folder / "model.onnx")
    (folder / "report.json").write_bytes(json_bytes(report))
    page = html_page(result.rewrite.source.name, result.verdict, result.sections(), report)
    (folder / "report.html").write_text(page, encoding="utf-8", errors="replace")
    (folder / "manifest.json").write_bytes(json_bytes(_manifest(result, report, folder)))


def _manifest(result: Conversion, report: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    rewrite, graph = result.rewrite, result.rewrite.model.graph
    names, found = class_names(rewrite.model), rewrite.found
    record = Record.of(rewrite.model)
    spec = record.preprocessing
    target = result.target
    return {
        "format": MANIFEST_FORMAT,
        "boxforge": __version__,
        "source": {"file": rewrite.source.name, "sha256": sha256_of(rewrite.source)},
        "files": {name: sha256_of(folder / name) for name in files_in(folder)},
        "target": {"name": target.name, "architecture": target.architecture} if target else {},
        "inputs": {one.name: declared_shape(one) for one in graph.input},
        "input_types": {one.name: element_type(one).name for one in graph.input},
        "box_units": record.box_units,
        "outputs": {one.name: declared_shape(one) for one in graph.output},
        "output_types": {one.name: element_type(one).name for one in graph.output},
        "classes": [
            names.get(index, str(index)) for index in range(found.class_count if found else 0)
        ],
        "head": asdict(found.head.coding) if found and found.head else None,
        "overrides": rewrite.overrides,
        "raised_limits": report["raised_limits"],
        "user_ops": {name: op and op.version for name, op in user_ops_in(rewrite.model).items()},
        "head_spec": record.head_spec.to_dict() if record.head_spec else None,
        "dequantised": record.dequantised,
        "max_drop": record.max_drop,
        **{key: report[key] for key in ("rules", "precision", "preprocessing", "engine", "passed")},
        "model_passed": result.model_passed,
        "failures": result.failures,
        "preprocessing_spec": spec.to_dict() if spec else None,
    }
