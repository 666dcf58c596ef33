"""Every check of a model that is no detector: its outputs are compared value by value."""

from __future__ import annotations

from boxforge.feeding import ImageFeeder
from boxforge.verify.judge import tensors
from boxforge.verify.judge.overlap_models import compare_on_random_boxes
from boxforge.verify.layers import trace_layers
from boxforge.verify.sides import Group, Observation, Side
from boxforge.verify.sides.feeders import group_of
from boxforge.verify.sides.no_detector import ValueEngineSide, ValueSide, has_overlap_op
from boxforge.verify.sides.opening import Sides
from boxforge.verify.verdict import Check, Verdict


class ValueChecks:
    #: An output need not have a row for each image, so each image fills a batch of its own.
    group_size = 1

    def __init__(self, sides: Sides, verdict: Verdict) -> None:
        self._sides, self._verdict = sides, verdict
        self._has_images = isinstance(sides.feeder, ImageFeeder)

    def add(self, indices: range, group: Group) -> dict[Side, list[Observation]]:
        sides, verdict = self._sides, self._verdict
        share, bias = verdict.limit.for_outliers().overlap, verdict.limit.value_bias
        results = [result.tensors for side in sides.others for (result,) in side.observe(group)]
        ((reference,),) = sides.reference.observe(group)
        compared = [
            tensors.compare_tensor(name, expected, outputs.get(name), share, bias)
            for name, expected in reference.tensors.items()
            for outputs in results
        ]
        verdict.tensors = tensors.totals(verdict.tensors + compared)
        if self._has_images:
            verdict.images += len(indices)
        return {}

    def finish(self) -> None:
        sides, verdict, last = self._sides, self._verdict, self._sides.others[-1]
        models = sides.reference.model, sides.others[0].model
        if not self._has_images and has_overlap_op(models[1]):
            runs = [
                run for side in sides.others if isinstance(side, ValueSide) for run in side.runs
            ]
            verdict.tensors = tensors.totals(
                output for run in runs for output in compare_on_random_boxes(*models, run)
            )
        if isinstance(last, ValueEngineSide):
            if last.has_run or last.error:
                verdict.sides += last.totals
            else:
                reason = "the engine was not run: it takes none of these shapes"
                verdict.probes.append(Check.skipped("engine", None, reason))
        if self._has_images and sides.settings.layers:
            feeds = next(group_of(sides.feeder, [0]).batches(last.batch))[0]
            verdict.layers = trace_layers(*models, [feeds], verdict.precision)
