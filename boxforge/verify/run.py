"""Runs the original and the converted model over the images, a batch at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxforge.calib import precision_of
from boxforge.calib.recall import Recall
from boxforge.converted import Record, default_thresholds
from boxforge.detections import Detections
from boxforge.errors import first_line
from boxforge.evaluation import Labels
from boxforge.feeding import ImageFeeder, PreprocessingLike, Sample, resolve_preprocessing
from boxforge.graph_rewrite import Recognition
from boxforge.models import ImageInput
from boxforge.verify import tensors
from boxforge.verify.accuracy import Accuracy
from boxforge.verify.compare import Comparison, Difference, compare
from boxforge.verify.drift import Drift
from boxforge.verify.feeding import Feeder, feeder_for
from boxforge.verify.interface import check_same_input, the_nms_op, wrong_attributes
from boxforge.verify.invariants import broken_invariant
from boxforge.verify.reference import Expected, Reference
from boxforge.verify.runners import Side, cpu_sides
from boxforge.verify.tolerance import TOLERANCES
from boxforge.verify.verdict import SideTotals, Verdict

#: Called with the number of images done, and their total.
Progress = Callable[[int, int], None]
Arrays = Mapping[str, np.ndarray]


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
) -> Verdict:
    """`open_engine` gives a Polygraphy runner. If that fails, the other sides are still judged.

    `quantised` is the model that `original` was dequantised from.
    """
    check_same_input(found.image, converted)
    run = _Run(original, found, converted, images, preprocessing)
    run.verdict.accuracy = Accuracy(labels, found) if labels else None
    with contextlib.ExitStack() as active:
        if quantised:
            run.measure_drift_from(*quantised)
        for side in run.every_side():
            active.enter_context(side.runner)
        if open_engine:
            run.verdict.sides.append(totals := SideTotals("TensorRT engine"))
            with recorded_in(totals):
                run.engine = Side.of(active.enter_context(open_engine()), converted)
        count = len(run.feeder.names)
        for first in range(0, count, run.group):
            run.compare_images(range(first, min(first + run.group, count)))
            if progress:
                progress(run.verdict.images, count)
    return run.verdict


class _Run:
    def __init__(
        self,
        original: onnx.ModelProto,
        found: Recognition,
        converted: onnx.ModelProto,
        images: Sequence[Sample | Path],
        preprocessing: PreprocessingLike,
    ) -> None:
        record = Record.of(converted)
        op = the_nms_op(converted, found, record.keep_outputs)
        self._found, self._rules = found, replace(found.rules, **record.overrides)
        self._kept = found.source_nms.view if found.source_nms and record.keep_outputs else None
        self._reference = Reference(original, found, self._rules)
        self._original = Side.of(self._reference.runner, original)
        self._quantised: tuple[Reference, Side] | None = None
        self._overflow = op.node.output[5] if len(op.node.output) > 5 else ""
        self._sides = cpu_sides(converted, filter(None, [self._overflow]))
        self._thresholds = default_thresholds(converted)
        self.engine: Side | None = None
        resolved = resolve_preprocessing(original, preprocessing, record)
        self.feeder: Feeder = feeder_for(original, found, self._rules, images, resolved.spec)
        # The original and the engine take one batch. A dynamic model must also keep two apart.
        is_dynamic = (
            found.image
            and not isinstance(found.batch, int)
            and ImageInput.of(converted).is_dynamic(0)
        )
        lists_each = not self._kept or self._kept.lists[0].batched
        self.group = 2 if is_dynamic and lists_each else self.feeder.batch
        self.verdict = Verdict(
            precision=precision_of(converted, original),
            rules=self._rules,
            reference=self._reference.description,
            preprocessing=self.feeder.description,
            sides=[SideTotals(side.name) for side in self._sides],
            wrong_attributes=wrong_attributes(op, found, self._rules),
            max_drop=record.max_drop,
        )

    def measure_drift_from(self, model: onnx.ModelProto, found: Recognition) -> None:
        reference = Reference(model, found, self._rules)
        self._quantised, self.verdict.drift = (reference, Side.of(reference.runner, model)), Drift()

    def every_side(self) -> list[Side]:
        return [self._original, *self._sides, *(self._quantised[1:] if self._quantised else ())]

    def compare_images(self, indices: range) -> None:
        verdict, batch = self.verdict, self.feeder.batch
        items = [self.feeder.item(index) for index in indices]
        items += items[-1:] * (self.group - len(items))
        parts = [self._feeds(items[first : first + batch]) for first in range(0, self.group, batch)]
        originals = list(map(self._original.run, parts))
        places = [divmod(image, batch) for image in range(len(indices))]
        expected = [self._reference.expected(originals[part], image) for part, image in places]
        for index, due in zip(indices, expected, strict=True):
            self._score(None, due.detections, index)

        given = self._feeds(items)
        for side, totals in zip(self._sides, verdict.sides, strict=False):
            outputs = side.run(given)
            for image, index in enumerate(indices):
                self._judge(outputs, image, index, expected[image], totals)
            given = outputs | given
        self._compare_other_outputs(originals, given)
        if self.engine and not verdict.sides[-1].error:
            with recorded_in(verdict.sides[-1]):
                results = list(map(self.engine.run, parts))
                for (part, image), index, due in zip(places, indices, expected, strict=True):
                    self._judge(results[part], image, index, due, verdict.sides[-1])
                for one, result in zip(originals, results, strict=True):
                    self._compare_other_outputs([one], result)
        if self._quantised and verdict.drift:
            reference, side = self._quantised
            results = list(map(side.run, parts))
            for (part, image), due in zip(places, expected, strict=True):
                verdict.drift.add(
                    reference.expected(results[part], image).detections, due.detections
                )
        verdict.images += len(indices)
        verdict.reference_detections += sum(len(one.detections) for one in expected)
        verdict.export_faults += sum(one.export_faults for one in expected)

    def _feeds(self, items: Sequence[Any]) -> dict[str, np.ndarray]:
        return self._thresholds | self._found.with_rules(self.feeder.feeds(items), self._rules)

    def _judge(
        self, outputs: Arrays, image: int, index: int, expected: Expected, totals: SideTotals
    ) -> None:
        tolerance, decoded, broken = TOLERANCES[self.verdict.precision], expected.decoded, None
        if self._kept:
            found = self._kept.read(outputs, image)
        else:
            broken = broken_invariant(outputs, image, decoded.boxes.shape[1])
            found = Detections.from_outputs(outputs, image)
            found = found if broken else self._found.in_pixels(found)
        if broken:
            comparison = Comparison([], [Difference("invalid", broken)])
        else:
            comparison = compare(expected.detections, found, decoded, self._rules, tolerance)
            self._score(totals.name, found, index)
        totals.add(self.feeder.names[index], len(found), comparison, tolerance)
        if tolerance.least_recall and not broken:
            totals.recall = totals.recall or Recall(self._rules.score_threshold)
            totals.reverse_recall = totals.reverse_recall or Recall(self._rules.score_threshold)
            totals.recall.add(expected.detections, found)
            totals.reverse_recall.add(found, expected.detections)
        # Without suppression, the cap loses nothing that would have been kept.
        if self._overflow in outputs and self._rules.suppression != "none":
            totals.overflowed_images += bool(outputs[self._overflow][image, 0])

    def _score(self, side: str | None, found: Detections, index: int) -> None:
        accuracy, feeder = self.verdict.accuracy, self.feeder
        if accuracy and isinstance(feeder, ImageFeeder) and (placement := feeder.placement(index)):
            accuracy.add(side, found, feeder.samples[index].path, placement)

    def _compare_other_outputs(self, originals: Sequence[Arrays], outputs: Arrays) -> None:
        share = TOLERANCES[self.verdict.precision].for_outliers().score
        compared = list(self.verdict.tensors)
        for name in self._found.other_outputs:
            due = originals[0][name]
            if name in outputs and outputs[name].shape != due.shape and due.ndim:
                due = np.concatenate([one[name] for one in originals])
            compared.append(tensors.compare_tensor(name, due, outputs.get(name), share))
        self.verdict.tensors = tensors.totals(compared)


@contextlib.contextmanager
def recorded_in(totals: SideTotals) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Polygraphy's and TensorRT's errors have no common base.
        totals.error = first_line(error)
