"""Converts every public test model in FP32, and prints the figures of docs/models.md."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import boxforge
from benchmarks.coco_ap import CASES
from boxforge.images import find_images

_IMAGES = 24
_HEADS = {case.model: case.preset for case in CASES if case.is_raw}
_PRESETS = {case.model: case.preset for case in CASES} | {"ultraface_rfb320": "ultraface"}


def row(source: Path, images: Path, folder: Path) -> tuple[str, bool]:
    head, preset = _HEADS.get(source.stem), _PRESETS.get(source.stem)
    start = time.perf_counter()
    rewritten = boxforge.rewrite(source, folder / "rewritten.onnx", head=head)
    seconds = time.perf_counter() - start
    result = boxforge.convert(
        source, images, folder, precision="fp32", target="rtx", head=head, preprocessing=preset
    )
    fused = [one.found and one.found.head for one in (rewritten, result.rewrite)]
    cells = [
        source.stem,
        " / ".join(dict.fromkeys("decode and NMS" if one else "NMS" for one in fused)),
        *map(str, rewritten.tail_nodes),
        f"{seconds:.1f}",
        result.engine.error or "builds",
        "; ".join(result.verdict.failures) or f"{result.verdict.reference_detections} verified",
    ]
    return f"| {' | '.join(cells)} |", result.verdict.passed


def main() -> None:
    data, passed = Path(os.environ.get("BOXFORGE_TEST_DATA", "../shared")), []
    print(
        "| File | Fused | Nodes before | After | Seconds to rewrite | TensorRT-RTX | Detections |"
    )
    with tempfile.TemporaryDirectory() as scratch:
        (photos := Path(scratch, "photos")).mkdir()
        for path in find_images(data / "data/coco/images/val")[:_IMAGES]:
            shutil.copy(path, photos)
        for source in sorted([*data.glob("models/*.onnx"), *data.glob("tails/*.onnx")]):
            images = data / "data/fibrils" if source.stem.startswith("tau") else photos
            line, verdict = row(source, images, Path(scratch, "out"))
            passed.append(verdict)
            print(line, flush=True)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
