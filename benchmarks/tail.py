"""Times a model's exported tail in onnxruntime against the CPU op, on one thread and real maps.

Usage: python -m benchmarks.tail MODEL_WITH_NMS.onnx IMAGES
"""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from boxforge.detections import Detections
from boxforge.graph_rewrite import recognise
from boxforge.graph_rewrite.tail import Tail
from boxforge.images import find_images, preprocess
from boxforge.models import open_session, read_model, run_session, with_outputs
from boxforge.native.library import NativeOp
from boxforge.ops import DECODE_NMS
from boxforge.ops.decode_nms import to_attributes
from boxforge.verify.matching import match
from boxforge.verify.tolerance import TOLERANCES

WARM_UPS, RUNS, IMAGES = 20, 96, 12


def milliseconds(run: Callable[[Any], object], inputs: Sequence[Any]) -> np.ndarray:
    """p50 and p90, over the inputs in turn."""
    times = []
    for one in itertools.islice(itertools.cycle(inputs), WARM_UPS + RUNS):
        start = time.perf_counter()
        run(one)
        times.append(time.perf_counter() - start)
    return np.percentile(times[WARM_UPS:], [50, 90]) * 1000


def main(model_path: Path, images: Path) -> None:
    model = read_model(model_path)
    found, tail = recognise(model), Tail(model)
    if not found.source_nms:
        sys.exit("the model has no NMS of its own to compare with")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    isolated = tail.extract([output.name for output in model.graph.output])
    exported = onnxruntime.InferenceSession(isolated.SerializeToString(), options)
    native = NativeOp(DECODE_NMS, to_attributes(found.head.coding, found.rules))

    backbone = open_session(with_outputs(model, tail.sources))
    feeds, maps = [], []
    for path in find_images(images)[:IMAGES]:
        batch = np.stack([preprocess(path, *found.image.shape[1:])] * found.image.shape[0])
        tensors = run_session(backbone, {found.image.name: batch})
        feeds.append({name: tensors[name] for name in tail.sources})
        maps.append([tensors[name] for name in found.head.maps])
        theirs = found.source_nms.view.read(run_session(exported, feeds[-1]), 0)
        names = (tensor.name for tensor in DECODE_NMS.outputs)
        ours = Detections.from_outputs(dict(zip(names, native(maps[-1]), strict=True)), 0)
        if not len(match(theirs, ours, TOLERANCES["fp32"])) == len(theirs) == len(ours):
            sys.exit(f"the two sides disagree on {path}")

    before = milliseconds(lambda feed: exported.run(None, feed), feeds)
    after = milliseconds(native, maps)
    print(f"exported tail in onnxruntime: p50 {before[0]:.3f} ms, p90 {before[1]:.3f} ms")
    print(f"boxforge's CPU op:            p50 {after[0]:.3f} ms, p90 {after[1]:.3f} ms")
    print(f"ratio at p50: {before[0] / after[0]:.1f}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
