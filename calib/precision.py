"""Takes a rewritten FP32 model to the precision that was asked for."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from boxforge.calib.batches import Batches
from boxforge.calib.budget import assurance
from boxforge.calib.budget.search import Search, agreement_on, search
from boxforge.calib.detecting import nms_op_of
from boxforge.calib.fp16.lowering import PinnedNode, to_fp16
from boxforge.calib.fp16.ranges import pins_asked_for, pins_for_range
from boxforge.calib.fp16.simulate import with_explicit_rounding
from boxforge.calib.int8 import calibrating
from boxforge.calib.int8.cache import CLASSIC, Calibration
from boxforge.calib.int8.own_quantisers import warnings_about_quantisers
from boxforge.calib.int8.placement import Layer, find_layers, multiply_adds, quantised_inputs
from boxforge.calib.int8.quantising import to_int8
from boxforge.calib.options import AUTO, NO_BUDGET, Data, Options
from boxforge.calib.plan import RETURNED, Budget, Plan, PlannedLayer
from boxforge.calib.structure import Structure, structure_of
from boxforge.calib.typed_graph import from_inputs
from boxforge.errors import InputError
from boxforge.feeding import Sample

_NO_RANGE = "the calibration has no range for its input"
#: How often a search that misses its budget on unseen images is repeated, with a stricter aim.
_RETRIES, _LEAST_TIGHTENING = 2, 0.8

_log = logging.getLogger(__name__)


def set_precision(
    model: onnx.ModelProto, precision: str, options: Options, batches: Batches, data: Data
) -> tuple[onnx.ModelProto, Plan]:
    """For INT8, the model's opset must be at least INT8_OPSET."""
    if precision == "fp32":
        pins_asked_for(batches.model, model, options.keep_fp32)
        return model, Plan()
    calibrating.check_is_fresh(options, batches, data)
    job = _Job.of(model, options, batches, data)
    if precision == "fp16":
        return job.in_fp16()
    if not job.structure.has_quantisers:
        return job.in_int8()
    if options.asks_for_a_budget or options.method:
        flag = "--max-drop" if options.asks_for_a_budget else "--method"
        raise InputError(f"{flag} cannot be applied: the model has its own Q/DQ, which stays")
    lowered, plan = job.in_fp16()
    return lowered, replace(plan, precision="int8")


@dataclass(frozen=True)
class _Job:
    model: onnx.ModelProto
    options: Options
    batches: Batches
    data: Data
    structure: Structure
    #: The pins that no image is needed for.
    pins: dict[str, str]
    notes: tuple[str, ...]

    @classmethod
    def of(cls, model: onnx.ModelProto, options: Options, batches: Batches, data: Data) -> _Job:
        asked, notes = pins_asked_for(batches.model, model, options.keep_fp32)
        structure = structure_of(model)
        notes += ["the model's own Q/DQ stays as it is"] * structure.has_quantisers
        return cls(model, options, batches, data, structure, structure.fp32 | asked, tuple(notes))

    def in_fp16(self) -> tuple[onnx.ModelProto, Plan]:
        peaks, source, warnings = self._peaks()
        warnings += warnings_about_quantisers(self.model)
        lowered, pinned = self._lowered(self.model, peaks)
        return lowered, Plan("fp16", pinned, source, notes=self.notes, warnings=tuple(warnings))

    def in_int8(self) -> tuple[onnx.ModelProto, Plan]:
        options, model = self.options, self.model
        if options.asks_for_a_budget and not nms_op_of(model):
            raise InputError("--max-drop cannot be applied: the model gives no detections")
        possible = [one for one in find_layers(model, self.structure.heads) if not one.obstacle]
        if not possible:
            raise InputError("the model has no Conv, Gemm or MatMul layer that could be INT8")
        calibration, samples, unseen, source = self._calibration(possible)
        warnings = calibrating.warnings_about(calibration)
        peaks = calibration.peaks or self._peaks()[0]
        pinned = {node.output: node.reason for node in self._lowered(model, peaks)[1]}
        layers = self._layers(calibration, pinned)
        usable = [one for one in layers if not one.obstacle]

        chosen, notes = self._search(calibration, usable, samples), list(self.notes)
        aim = self._budget
        for retries_left in range(_RETRIES if samples else 0, -1, -1):
            kept = [one for one in usable if one.output not in chosen.returned]
            quantised = to_int8(model, kept, calibration.ranges[chosen.method])
            lowered, pinned_nodes = self._lowered(quantised, peaks, lower_quantisers=True)
            judged = self._judged(lowered, unseen) if kept else None
            if not (retries_left and aim and judged and judged.drop > judged.max_drop):
                break
            # The ranges were fitted to the search's images, so others lose a little more.
            aim *= min(judged.max_drop / (judged.drop + 2 * judged.drop_error), _LEAST_TIGHTENING)
            notes.append(f"the search was tightened after {judged.describe()}")
            ranges = {chosen.method: calibration.ranges[chosen.method]}
            stricter = search(model, usable, ranges, aim, self.batches, samples)
            chosen = replace(stricter, max_drop=judged.max_drop)
        if not options.cache:
            warnings += calibrating.warnings_about_fixed_inputs(
                self._side_inputs_of(kept), self.batches, samples
            )
        judging = unseen or self.data.images
        if judging and not calibrating.not_among(judging, set(calibration.images)):
            notes.append("the calibration saw all of the images, so the check flatters it")
        plan = Plan(
            "int8", pinned_nodes, source, self._planned(layers, chosen, pinned), chosen.method,
            max_drop=self._budget, budget=judged, notes=tuple(dict.fromkeys(notes)),
            warnings=tuple(warnings), unseen=tuple(unseen) or None,
        )  # fmt: skip
        return lowered, self._concluded(plan, calibration, chosen, usable)

    @property
    def _budget(self) -> float | None:
        return self.options.budget if nms_op_of(self.model) else None

    def _concluded(
        self, plan: Plan, calibration: Calibration, chosen: Search, layers: Sequence[Layer]
    ) -> Plan:
        """With the calibration to store, which keeps the search and the verdict on it."""
        failures, warnings = plan.failures, [assurance.NO_DETECTOR]
        if plan.max_drop is not None and not (plan.budget or failures):
            failures = assurance.doubts(self.options, calibration, chosen)
        if nms_op_of(self.model):
            warnings = assurance.warnings_about_budget(self.options, chosen, plan)
        if plan.budget and not failures:  # It has met the budget, even if no search was run.
            among = chosen.among or tuple(layer.output for layer in layers)
            chosen = replace(chosen, max_drop=plan.max_drop, among=among)
        stored = replace(calibration, search=chosen, failures=tuple(failures))
        return replace(plan, calibration=stored, warnings=(*plan.warnings, *warnings))

    def _side_inputs_of(self, layers: Sequence[Layer]) -> list[str]:
        read = {one.input for one in layers}
        inputs = self.structure.beside_image
        return [name for name in inputs if read.intersection(from_inputs(self.model, [name]))]

    def _lowered(
        self, model: onnx.ModelProto, peaks: Mapping[str, float], lower_quantisers: bool = False
    ) -> tuple[onnx.ModelProto, tuple[PinnedNode, ...]]:
        pins = pins_for_range(self.model, peaks) | self.pins
        lowered, pinned = to_fp16(model, self.structure.geometry, pins, lower_quantisers)
        return lowered, tuple(pinned)

    def _peaks(self) -> tuple[Mapping[str, float], str | None, list[str]]:
        """With what they were observed on, and any warnings about that."""
        if (cache := self.options.cache) and cache.peaks:
            return cache.peaks, self._cache_described(cache), calibrating.warnings_about(cache)
        if samples := self.data.calibration or self.data.images:
            _log.info("Observing the ranges on %d images", len(samples))
            seen = calibrating.observed(self.model, self.batches.of(samples))
            return seen.peaks, f"{len(samples)} images", calibrating.warnings_about(seen)
        if not (generated := list(self.batches.generated())):
            return {}, None, []
        source = f"{len(generated)} generated images: give real ones with --calib-images"
        return calibrating.observed(self.model, generated).peaks, source, []

    def _cache_described(self, cache: Calibration) -> str:
        name = self.options.cache_file.name if self.options.cache_file else ""
        if CLASSIC in cache.ranges:
            return f"{name}, TensorRT's cache, which does not say what it was made for"
        return f"{len(cache.images)} images, in {name}"

    def _calibration(
        self, layers: Sequence[Layer]
    ) -> tuple[Calibration, list[Sample], list[Sample], str]:
        """With the samples that a search may use, those that may judge, and its origin in words."""
        data, cache = self.data, self.options.cache
        if cache and cache.model:
            return cache, *self._beside(cache), self._cache_described(cache)
        at_hand = calibrating.distinct([*(data.calibration or ()), *data.images])
        if cache and (self._budget is None or len(at_hand) < 2):
            return cache, [], list(data.images or at_hand), self._cache_described(cache)
        if not at_hand:
            raise InputError("INT8 needs a calibration: give --calib-images or --calibration")
        if data.images or self._budget is None:
            own, unseen = calibrating.divided(data)
        else:
            own, unseen = calibrating.halved(at_hand)
        if cache:
            return cache, own, unseen, self._cache_described(cache)
        profiled = set(quantised_inputs(self.model, layers).values())
        given = data.calibration or data.images
        made = calibrating.calibrated(
            self.model, profiled, self.batches, own, self.options.percentile, given
        )
        return made, own, unseen, f"{len(own)} images"

    def _beside(self, cache: Calibration) -> tuple[list[Sample], list[Sample]]:
        """For our own cache: the samples that a search may use, and those that may judge."""
        data, known = self.data, set(cache.images)
        at_hand = calibrating.distinct([*(data.calibration or ()), *data.images])
        seen = [sample for sample in at_hand if sample.digest() in known]
        unseen = calibrating.not_among(data.images or at_hand, known)
        if unseen or self._budget in (None, self.options.cached_budget):
            return seen, unseen
        # It kept no image back. The ranges saw them all, but at least the search need not.
        return calibrating.halved(seen) if len(seen) > 1 else ([], [])

    def _layers(self, calibration: Calibration, pinned: Mapping[str, str]) -> list[Layer]:
        known = set.intersection(*map(set, calibration.ranges.values()))
        layers = find_layers(self.model, {**self.structure.heads, **pinned})
        wanted = [one for one in layers if not one.obstacle]
        missing = [one for one in wanted if one.input not in known]
        if 2 * len(missing) > len(wanted):
            raise InputError(
                f"the calibration {self.options.cache_file} is for another model: it has no range "
                f"for the inputs of {len(missing)} of {len(wanted)} layers, such as "
                f"{missing[0].input!r}"
            )
        if not wanted:
            raise InputError(f"no layer can be INT8: {layers[0].name}, since {layers[0].obstacle}")
        return [replace(one, obstacle=_NO_RANGE) if one in missing else one for one in layers]

    def _search(
        self, calibration: Calibration, layers: Sequence[Layer], samples: Sequence[Sample]
    ) -> Search:
        method, budget, ranges = self.options.method, self._budget, calibration.ranges
        if method not in (None, AUTO, *ranges):
            raise InputError(f"the calibration {self.options.cache_file} has no ranges by {method}")
        is_off, earlier = budget is None and bool(nms_op_of(self.model)), calibration.search
        if earlier and method in (None, AUTO, earlier.method):
            if earlier.max_drop == budget and earlier.covers(layers) and not is_off:
                return earlier
            if budget is None or not samples:
                method = earlier.method
        if method and method in ranges:
            ranges = {method: ranges[method]}
        elif not nms_op_of(self.model) or (calibration.detections == 0 and budget is None):
            ranges = dict(list(ranges.items())[:1])
        had_a_budget = self.options.cached_budget not in (None, NO_BUDGET)
        if not samples and ((had_a_budget and budget is not None) or len(ranges) > 1):
            raise InputError(
                f"the calibration {self.options.cache_file} was made with another --method, "
                "--max-drop or --keep-fp32: give its images with --calib-images, to search again"
            )
        # With no images to search on, every layer is INT8, and that is what gets judged.
        searched_under = budget if samples else None
        chosen = search(self.model, layers, ranges, searched_under, self.batches, samples)
        return replace(chosen, max_drop=NO_BUDGET) if is_off else chosen

    def _judged(self, lowered: onnx.ModelProto, unseen: Sequence[Sample]) -> Budget | None:
        if (max_drop := self._budget) is None:
            return None
        if not unseen and self.data.images and self.options.cached_budget == max_drop:
            raise InputError(
                "the budget cannot be judged: the calibration saw all of the images. "
                "Give others, such as those that were its --val-images"
            )
        if not unseen:
            return None
        _log.info("Judging the budget on %d unseen images", len(unseen))
        found = agreement_on(self.model, with_explicit_rounding(lowered), self.batches.of(unseen))
        return Budget(max_drop, len(unseen), found.drop, found.drop_error, found.recall)

    def _planned(
        self, layers: Sequence[Layer], chosen: Search, pinned: Mapping[str, str]
    ) -> tuple[PlannedLayer, ...]:
        samples = self.data.calibration or self.data.images
        batches = self.batches.quietly().of(samples[:1]) if samples else self.batches.generated()
        batch = next(batches, None)
        costs = multiply_adds(self.model, layers, batch.feeds) if batch else {}
        planned = []
        for one in layers:
            reason = one.obstacle or (RETURNED if one.output in chosen.returned else None)
            precision = "fp32" if one.output in pinned else "fp16" if reason else "int8"
            cost, effect = costs.get(one.output, 1), chosen.effects.get(one.output)
            planned.append(PlannedLayer(one.name, one.op_type, precision, cost, reason, effect))
        return tuple(planned)
