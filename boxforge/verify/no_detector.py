"""Verifies a model that is no detector, by the values of its outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxforge.artifact.model import op_nodes
from boxforge.artifact.profiles import Profile
from boxforge.calib import precision_of
from boxforge.errors import InputError
from boxforge.feeding import ImageFeeder, Sample
from boxforge.graph_rewrite.detector.samples import Samples
from boxforge.models import open_session, run_on
from boxforge.ops import ROTATED_IOU
from boxforge.ops.user_nodes import user_nodes
from boxforge.preprocessing import Preprocessing
from boxforge.verify import tensors
from boxforge.verify.checks import Check
from boxforge.verify.layers import trace_layers
from boxforge.verify.overlap_models import compare_on_random_boxes
from boxforge.verify.run import recorded_in
from boxforge.verify.runners import Side, cpu_sides
from boxforge.verify.settings import Settings
from boxforge.verify.verdict import ENGINE_SIDE, SideTotals, Verdict

Arrays = dict[str, np.ndarray]


def verify_tensors(
    original: onnx.ModelProto,
    converted: onnx.ModelProto,
    images: Sequence[Sample | Path],
    preprocessing: Preprocessing | None,
    settings: Settings,
    open_engine: Callable[[], Any] | None = None,
    profile: Profile | None = None,
) -> Verdict:
    if settings.save_reference or settings.save_results:
        raise InputError("only detections can be saved, and this model gives none")
    if settings.sizes:
        raise InputError("--size needs a detector, and this model gives no detections")
    precision = precision_of(converted, original)
    verdict = Verdict(precision, None, "the original in onnxruntime", "generated boxes", [], [])
    verdict.tolerance = settings.tolerance_for(precision)
    function, native = cpu_sides(converted)
    runs = [function.run, lambda feeds: native.run(function.run(feeds) | feeds)]
    with contextlib.ExitStack() as active:
        active.enter_context(function.runner)
        active.enter_context(native.runner)
        engine = _Engine(profile or {}, runs[0])
        if open_engine:
            with recorded_in(engine.totals):
                engine.side = Side.of(active.enter_context(open_engine()), converted)
            runs.append(engine.run)
        if images:
            _compare_on(ImageFeeder(original, images, preprocessing), original, runs, verdict)
        elif any(one.op is ROTATED_IOU for one in op_nodes(converted)):
            verdict.tensors = tensors.totals(
                one for run in runs for one in compare_on_random_boxes(original, converted, run)
            )
        elif user_nodes(converted):
            _compare(_random_feeds(original), original, runs, verdict)
            verdict.preprocessing = "random inputs"
    if engine.runs or engine.totals.error:
        verdict.sides.append(engine.totals)
    elif open_engine:
        reason = "the engine was not run: it takes none of these shapes"
        verdict.probes.append(Check.skipped("engine", None, reason))
    if images and settings.layers:
        feeder = ImageFeeder(original, images, preprocessing)
        feeds = feeder.feeds([feeder.item(0)] * feeder.batch)
        verdict.layers = trace_layers(original, converted, [feeds], precision)
    return verdict


class _Engine:
    """Inputs that the engine cannot take go to the function, which is judged anyway."""

    def __init__(self, profile: Profile, otherwise: Callable[[Arrays], Arrays]) -> None:
        self._profile, self._otherwise = profile, otherwise
        self.side: Side | None = None
        self.totals, self.runs = SideTotals(ENGINE_SIDE), 0

    def run(self, feeds: Arrays) -> Arrays:
        fits = all(one.holds(feeds[name].shape) for name, one in self._profile.items())
        if self.side and fits and not self.totals.error:
            with recorded_in(self.totals):
                outputs = self.side.run(feeds)
                self.runs += 1
                return outputs
        return self._otherwise(feeds)


def _compare_on(
    feeder: ImageFeeder,
    original: onnx.ModelProto,
    runs: Sequence[Callable[[Arrays], Arrays]],
    verdict: Verdict,
) -> None:
    count = len(feeder.names)
    batches = (feeder.feeds([feeder.item(index)] * feeder.batch) for index in range(count))
    _compare(batches, original, runs, verdict)
    verdict.images, verdict.preprocessing = count, feeder.description


def _random_feeds(model: onnx.ModelProto) -> Iterator[Arrays]:
    """Wider integers may be sizes or indices, and stay as they are."""
    rng, samples = np.random.default_rng(0), next(Samples.choices(model))
    for scale in (0.1, 1.0, 10.0):
        feeds = samples.usual()
        for name, like in feeds.items():
            if like.dtype.kind == "f":
                feeds[name] = np.asarray(rng.normal(0, scale, like.shape), like.dtype)
            elif like.dtype in (np.int8, np.uint8):
                feeds[name] = np.asarray(rng.integers(0, 256, like.shape)).astype(like.dtype)
        yield feeds


def _compare(
    batches: Iterable[Arrays],
    original: onnx.ModelProto,
    runs: Sequence[Callable[[Arrays], Arrays]],
    verdict: Verdict,
) -> None:
    session = open_session(original, fuse_quantisers=False)
    share, bias = verdict.limit.for_outliers().overlap, verdict.limit.value_bias
    for feeds in batches:
        sides = [run(feeds) for run in runs]
        compared = [
            tensors.compare_tensor(name, due, outputs.get(name), share, bias)
            for name, due in run_on(session, feeds).items()
            for outputs in sides
        ]
        verdict.tensors = tensors.totals(verdict.tensors + compared)
