"""CPU time and peak memory of `convert` at a usual size and at ten times it, one size at a time."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    """A generated detector with a tiny backbone, so that the cost is ours and not the model's."""

    side: int = 320
    classes: int = 15
    batch: int = 1
    max_det: int = 300
    images: int = 2
    #: In the backbone, beside its first layers.
    nodes: int = 0
    has_nms: bool = False


_USUAL = Job()
#: For each size: the job, its field, and that field's two values.
PAIRS = {
    "pixels": (_USUAL, "side", 320, 1024),
    "classes": (Job(has_nms=True), "classes", 120, 1203),
    "batch": (Job(side=160), "batch", 6, 60),
    "max_det": (Job(side=448), "max_det", 300, 3000),
    "images": (Job(side=160), "images", 8, 80),
    "nodes": (_USUAL, "nodes", 300, 3000),
}
SINGLES = {
    "least": Job(side=64),
    "tile": Job(side=4096),
    "lvis": Job(side=640, classes=1203),
    "batch64": Job(side=256, batch=64),
}


def write_files(job: Job, folder: Path) -> None:
    import numpy as np
    from PIL import Image

    def deepened(g: Any, features: Any) -> Any:
        for _ in range(job.nodes // 6):  # Two nodes on each of three levels.
            features = g.op("Neg", g.op("Conv", features, -np.eye(12).reshape(12, 12, 1, 1)))
        return features

    import_module("tests.support.exports").Export(
        nms="op" if job.has_nms else None, classes=job.classes, batch=job.batch, top_k=1000,
        max_det=job.max_det, class_offset=2.0 * job.side, size=(job.side, job.side),
        edits={"features": deepened},
    ).save(folder / "original.onnx")  # fmt: skip
    (folder / "images").mkdir()
    for number in range(job.images):
        pixels = np.random.default_rng(number).integers(0, 256, (80, 80, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"{number}.png")


def cost(folder: Path, *arguments: str) -> tuple[float, float]:
    """CPU seconds of all threads, the kernel's share included, and the peak in megabytes."""
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "boxforge", *arguments]
        child = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{arguments[0]} failed:\n{log.read()}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def measure(job: Job, then_verify: bool = False) -> list[tuple[float, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A child's peak starts at its parent's, so this process stays small.
        with multiprocessing.Pool(1) as pool:
            pool.apply(write_files, (job, folder))
        given = "original.onnx", "--images", "images"
        # For another machine, so that no engine is built.
        flags = "-o", "out", "--target", "orin", "--max-det", str(job.max_det)
        costs = [cost(folder, "convert", *given, *flags)]
        return costs + ([cost(folder, "verify", *given, "out/model.onnx")] if then_verify else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join([*PAIRS, *SINGLES])}; or all")
    parser.add_argument("--verify", action="store_true", help="run it too, on the single jobs")
    options = parser.parse_args()
    for name in options.names or [*PAIRS, *SINGLES]:
        if name in PAIRS:
            job, field, *values = PAIRS[name]
            changes: list[dict[str, Any]] = [{field: value} for value in values]
            costs = [measure(replace(job, **change))[0] for change in changes]
            name += f", {values[0]} and {values[1]}"
        elif name in SINGLES:
            costs = measure(SINGLES[name], options.verify)
        else:
            parser.error(f"there is no job {name}")
        cells = (f"{seconds:.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in costs)
        print("", name, *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
