"""Runs the sides over the images, a group at a time, and keeps only totals."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from boxforge.artifact.model import Record
from boxforge.artifact.profiles import Profile
from boxforge.calib import precision_of
from boxforge.errors import BoxforgeError, reason_of
from boxforge.evaluation import Labels
from boxforge.feeding import ImageFeeder, PreprocessingLike, Sample, resolve_preprocessing
from boxforge.graph_rewrite import Recognition
from boxforge.models import class_names
from boxforge.verify import tensors
from boxforge.verify.accuracy import Accuracy
from boxforge.verify.checks import Check
from boxforge.verify.diagnosis import Diagnosis
from boxforge.verify.drift import Drift
from boxforge.verify.evidence import ShownImage
from boxforge.verify.feeding import Feeder, feeder_for, group_of
from boxforge.verify.interface import check_same_input, geometry_in_fp16, wrong_attributes
from boxforge.verify.judging import Judge
from boxforge.verify.probes import Probes
from boxforge.verify.settings import Settings
from boxforge.verify.sides import (
    ConvertedSource,
    EngineSource,
    Group,
    Observation,
    OriginalSource,
    ResultsWriter,
    Source,
)
from boxforge.verify.tolerance import coarsest
from boxforge.verify.tracing import traced
from boxforge.verify.verdict import SideTotals, Verdict

#: Called with the number of images done, and their total.
Progress = Callable[[int, int], None]


def verify_models(
    original: onnx.ModelProto,
    found: Recognition,
    converted: onnx.ModelProto,
    images: Sequence[Sample | Path],
    *,
    preprocessing: PreprocessingLike = None,
    quantised: tuple[onnx.ModelProto, Recognition] | None = None,
    open_engine: Callable[[], Any] | None = None,
    progress: Progress | None = None,
    labels: Labels | None = None,
    settings: Settings | None = None,
    files: Sequence[str] = ("", "", ""),
    profile: Profile | None = None,
) -> Verdict:
    """`open_engine` gives a Polygraphy runner. If that fails, the other sides are still judged.

    `quantised` is the model that `original` was dequantised from. `files` names the original, the
    converted model and the engine. `profile` holds the shapes that the engine takes.
    """
    check_same_input(found.image, converted)
    settings, record = settings or Settings(), Record.of(converted)
    second = ConvertedSource(converted, found, file=files[1], runner=settings.runner)
    second.facts = replace(second.facts, precision=precision_of(converted, original))
    rules, space = second.facts.rules, second.facts.anchor_space
    others: list[Source] = [second]
    if open_engine:
        facts = rules, second.facts.precision, found, files[2]
        others.append(EngineSource(open_engine, converted, *facts, profile=profile))
    resolved = resolve_preprocessing(original, preprocessing, record)
    feeder = feeder_for(original, found, rules, images, resolved.spec)
    first = OriginalSource(original, found, rules, file=files[0], anchor_space=space)
    run = Run(first, others, feeder, settings, labels, replace(record, box_units=found.input_pixel))
    run.verdict.wrong_attributes += wrong_attributes(second.op, found, rules)
    if quantised:
        run.measure_drift_from(OriginalSource(*quantised, rules))
    return run.to_the_end(progress)


class Run:
    def __init__(
        self,
        reference: Source,
        others: Sequence[Source],
        feeder: Feeder,
        settings: Settings,
        labels: Labels | None,
        record: Record,
    ) -> None:
        """`record` is that of the conversion, for saved results to pass on."""
        self._reference, self._others, self._feeder = reference, others, feeder
        self._settings, self._record, facts = settings, record, reference.facts
        self._sources = [reference, *others]
        precision = coarsest(one.facts.precision for one in self._sources)
        self._judge = Judge(facts, facts.rules, settings.tolerance_for(precision))
        self._totals = [[SideTotals(name) for name in one.names] for one in others]
        self._quantised: Source | None = None
        self._writers: list[tuple[int, ResultsWriter]] = []
        self._diagnosis, self._probes = Diagnosis(self._judge), Probes(self._judge, feeder)
        if settings.sizes:
            self._probes.check_takes_sizes(reference, others)
        names = next(filter(None, (class_names(one.facts.interface) for one in self._sources)), {})
        self.verdict = Verdict(
            precision, facts.rules, facts.description, feeder.description,
            [totals for of_one in self._totals for totals in of_one], [],
            accuracy=Accuracy(labels) if labels else None, max_drop=record.max_drop,
            tolerance=self._judge.tolerance, class_names=labels.names if labels else names,
        )  # fmt: skip
        for source in self._sources:
            self.verdict.machines += [
                {"side": name, "file": source.facts.file, "runs_on": source.facts.runs_on}
                for name in source.names
            ]
            if isinstance(source, ConvertedSource):
                self.verdict.wrong_attributes += geometry_in_fp16(source.model, source.op)

    def measure_drift_from(self, quantised: Source) -> None:
        self._quantised, self.verdict.drift = quantised, Drift()
        self._sources.append(quantised)

    def to_the_end(self, progress: Progress | None) -> Verdict:
        verdict, count = self.verdict, len(self._feeder.names)
        # A model with a free batch must also keep two images apart.
        size = max(one.batch or 2 for one in self._sources)
        with contextlib.ExitStack() as active:
            self._open(active)
            with self._timed("comparison"):
                for first in range(0, count, size):
                    self._compare(range(first, min(first + size, count)))
                    if progress:
                        progress(verdict.images, count)
            with self._timed("invariants and diagnosis"):
                self._look_further()
            if self._settings.save_results and (error := verdict.sides[-1].error):
                raise BoxforgeError(f"no results were saved: {error}")
        return verdict

    def _open(self, active: contextlib.ExitStack) -> None:
        own = SideTotals(self._reference.names[-1])
        with recorded_in(own) if self._reference.may_fail else contextlib.nullcontext():
            self._reference.open(active)
        if error := own.error:
            raise BoxforgeError(f"{self._reference.facts.file} did not run: {error}")
        for source, totals in zip(self._others, self._totals, strict=True):
            with recorded_in(totals[0]) if source.may_fail else contextlib.nullcontext():
                source.open(active)
        if self._quantised:
            self._quantised.open(active)
        files = (0, self._settings.save_reference), (len(self._others), self._settings.save_results)
        for position, path in files:
            if path:
                source = self._sources[position]
                facts = replace(source.facts, interface=self._recorded(source.facts.interface))
                writer = ResultsWriter.at(path, source.names[-1], facts, self._feeder.description)
                self._writers.append((position, active.enter_context(writer)))

    def _recorded(self, model: onnx.ModelProto) -> onnx.ModelProto:
        interface, record = onnx.ModelProto(metadata_props=model.metadata_props), self._record
        weights = {one.name for one in model.graph.initializer}
        interface.graph.input.extend(one for one in model.graph.input if one.name not in weights)
        if isinstance(self._feeder, ImageFeeder):
            record = self._feeder.resolved.recorded_in(record)
        record.write(interface)
        return interface

    def _compare(self, indices: range) -> None:
        verdict, feeder, start = self.verdict, self._feeder, time.perf_counter()
        group = group_of(feeder, indices, any(one.is_live for one in self._sources))
        verdict.seconds["preprocessing"] += time.perf_counter() - start
        observed = [self._reference.observe(group, as_reference=True)[-1]]
        for index, due in zip(indices, expected := observed[0], strict=True):
            if due.broken and not verdict.probes:
                detail = f"the reference is invalid. In {feeder.names[index]}, {due.broken}"
                verdict.probes.append(Check.failed("invariants", None, detail))
            self._score(None, due, index)
            self._judge.count_reference(due, verdict.reference_filled)
            self._probes.consider(index, len(due.detections))
        for source, of_source in zip(self._others, self._totals, strict=True):
            observed.append([])
            if not of_source[0].error:
                with recorded_in(of_source[0]) if source.may_fail else contextlib.nullcontext():
                    observed[-1] = self._judge_source(source, of_source, group, indices, expected)
        for position, writer in self._writers:
            for index, key, one in zip(
                indices, group.identities(), observed[position], strict=False
            ):
                writer.add(feeder.names[index], key, one)
        if self._quantised and verdict.drift:
            for theirs, due in zip(self._quantised.observe(group)[0], expected, strict=True):
                verdict.drift.add(theirs.detections, due.detections)
        verdict.images += len(indices)
        verdict.reference_detections += sum(len(one.detections) for one in expected)
        verdict.export_faults += sum(one.export_faults for one in expected)

    def _judge_source(
        self,
        source: Source,
        of_source: Sequence[SideTotals],
        group: Group,
        indices: range,
        expected: Sequence[Observation],
    ) -> list[Observation]:
        is_saved = bool(self._settings.save_results) and source is self._others[-1]
        sides, verdict = source.observe(group, as_reference=is_saved), self.verdict
        for totals, observations in zip(of_source, sides, strict=True):
            for index, due, got in zip(indices, expected, observations, strict=True):
                shown = self._shown(index)
                comparison = self._judge(shown.name, due, got, source.facts, totals)
                verdict.evidence.add(totals.name, shown, due.detections, got.detections, comparison)
                place = (index - indices[0]) % (source.batch or len(indices))
                self._diagnosis.add(totals.name, index, place, due, got, comparison)
                self._score(totals.name, got, index)
        limit, thin = self._judge.tolerance, not (source.is_live and self._reference.is_live)
        for due, got in zip(expected, sides[-1], strict=True):
            compared = tensors.compare_tensors(due.tensors, got.tensors, limit, thin)
            verdict.tensors = tensors.totals(verdict.tensors + compared)
        return sides[-1]

    def _shown(self, index: int) -> ShownImage:
        feeder = self._feeder
        if not isinstance(feeder, ImageFeeder) or not (image := feeder.resolved.image):
            return ShownImage(feeder.names[index], None, lambda: None, None)
        sample, size = feeder.samples[index], (image.shape[3], image.shape[2])
        path = None if sample.columns else sample.path
        return ShownImage(sample.name, path, partial(feeder.placement, index), size)

    def _score(self, side: str | None, observation: Observation, index: int) -> None:
        accuracy, feeder = self.verdict.accuracy, self._feeder
        if not accuracy or observation.broken or not isinstance(feeder, ImageFeeder):
            return
        if placement := feeder.placement(index):
            accuracy.add(side, observation.detections, feeder.samples[index].path, placement)

    def _look_further(self) -> None:
        verdict, reference = self.verdict, self._reference
        for source, totals in zip(self._others, self._totals, strict=True):
            if not totals[0].error:
                verdict.probes += self._probes.batches(source)
                verdict.probes += self._probes.sizes(reference, source, self._settings.sizes)
        verdict.diagnosis = self._diagnosis.sentences(verdict, reference, self._feeder)
        if self._settings.layers:
            indices = self._diagnosis.worst_images() or [self._probes.busiest]
            verdict.layers = traced(
                reference, self._others[0], self._feeder, indices, verdict.precision
            )

    @contextlib.contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        """The stage gets what neither inference nor preprocessing took."""
        seconds, start = self.verdict.seconds, time.perf_counter()
        yield
        counted, seconds["inference"] = seconds["inference"], sum(s.seconds for s in self._sources)
        elsewhere = seconds["inference"] - counted + seconds["preprocessing"] * (not counted)
        seconds[stage] += time.perf_counter() - start - elsewhere


@contextlib.contextmanager
def recorded_in(totals: SideTotals) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Polygraphy's and TensorRT's errors have no common base.
        totals.error = reason_of(error)
