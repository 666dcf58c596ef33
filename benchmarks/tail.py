"""A model's exported tail in onnxruntime against the CPU op, on real head maps."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import one_thread_session
from benchmarks.timing import OURS, Times, measure
from boxforge.detections import Detections
from boxforge.graph_rewrite import recognise
from boxforge.graph_rewrite.detector.tail import Span, Tail
from boxforge.images import find_images, preprocess
from boxforge.models import read_model, run_session
from boxforge.native.cpu import NativeOp
from boxforge.ops import DECODE_NMS
from boxforge.ops.decode_nms import to_attributes
from boxforge.verify.matching import match
from boxforge.verify.tolerance import TOLERANCES

_IMAGES = 12


def time_tail(model_path: Path, images: Path) -> dict[str, Times]:
    model = read_model(model_path)
    found = recognise(model)
    if not (found.source_nms and found.head and found.image):
        sys.exit("the model has no decode and NMS of its own to compare with")
    tail = Tail(model, [found.image.name])
    span = Span(tail, found.head.maps, tail.detections)
    exported = one_thread_session(span.extract(span.ends, tail.zero_trace(found.feeds)))
    native = NativeOp(DECODE_NMS, to_attributes(found.head.coding, found.rules))

    feeds, maps = [], []
    for path in find_images(images)[:_IMAGES]:
        batch = np.stack([preprocess(path, *found.image.shape[1:])] * found.image.shape[0])
        tensors = tail.zero_trace({**found.feeds, found.image.name: found.image.tensor(batch)})
        feeds.append({one.name: tensors[one.name] for one in exported.get_inputs()})
        maps.append([tensors[name] for name in found.head.maps])
        theirs = found.source_nms.view.read(run_session(exported, feeds[-1]), 0)
        names = (tensor.name for tensor in DECODE_NMS.outputs)
        ours = Detections.from_outputs(dict(zip(names, native(maps[-1]), strict=True)), 0)
        if not len(match(theirs, ours, TOLERANCES["fp32"])) == len(theirs) == len(ours):
            sys.exit(f"the two sides disagree on {path}")

    levels = len(found.head.coding.strides)
    sides = {
        OURS: _in_turn(native, maps),
        "the export, in onnxruntime": _in_turn(lambda feed: exported.run(None, feed), feeds),
        "NumPy's max of the class logits": _in_turn(
            lambda given: [one.max() for one in given[levels : 2 * levels]], maps
        ),
    }
    return measure(sides)


def _in_turn(run: Callable[[Any], object], inputs: Sequence[Any]) -> Callable[[], object]:
    """The images take turns, so that no side finds its input in the nearest caches."""
    turns = itertools.cycle(inputs)
    return lambda: run(next(turns))
