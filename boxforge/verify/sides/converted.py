"""A converted model on the CPU, and its engine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from boxforge.artifact.model import Record, default_thresholds
from boxforge.artifact.profiles import Profile, image_sizes
from boxforge.calib import precision_of
from boxforge.detections import Detections
from boxforge.errors import InputError
from boxforge.graph_rewrite import Recognition
from boxforge.models import ImageInput, declared_shape, fed_inputs
from boxforge.native.cpu import chosen_variant
from boxforge.native.toolchain import find_gpu
from boxforge.ops import NMS
from boxforge.ops.nms_common import rules_of
from boxforge.rules import NmsRules
from boxforge.verify.interface import the_nms_op
from boxforge.verify.invariants import broken_invariant
from boxforge.verify.runners import Side, cpu_sides
from boxforge.verify.sides.op_inputs import OpInputs
from boxforge.verify.sides.source import (
    Facts,
    Feeds,
    Group,
    Observation,
    Source,
    lowest_candidate,
    observed_as_exported,
    tensors_of,
    this_cpu,
)
from boxforge.verify.verdict import ENGINE_SIDE

RUNNERS = ("both", "function", "native")
_OUR_OUTPUTS = (*(one.name for one in NMS.outputs), "det_extras")
#: Boxes that all lie within this are not in pixels.
_NORMALISED = 4
Units = tuple[float, float] | None


class _Outputs:
    """Reads what a converted model returns. `found` is its original, where that is at hand."""

    def __init__(
        self, model: onnx.ModelProto, rules: NmsRules, found: Recognition | None, units: Units
    ) -> None:
        """`units` are the other side's, for a file of the first release, which has none."""
        record, self._found, self._rules = Record.of(model), found, rules
        self.kept = found.source_nms.view if found and found.source_nms else None
        if not record.keep_outputs:
            self.kept = None
        elif not self.kept:
            raise InputError("only its original tells how to read a model made with --keep-outputs")
        units = found.input_pixel if found else record.box_units or units
        self._to_pixels, self._knows_units = [1 / one for one in units or (1, 1)], bool(units)
        names = [one.name for one in model.graph.output if one.name not in _OUR_OUTPUTS]
        self._others = found.other_outputs if found else names
        originals = found.feeds if found else ()
        self._thresholds = default_thresholds(model) | {
            one.name: np.array([getattr(rules, one.name)], np.float32)
            for one in fed_inputs(model)
            if one.name in ("score_threshold", "iou_threshold")
            and not (model.graph.node or one.name in originals)
        }

    def completed(self, feeds: Feeds) -> Feeds:
        feeds = self._found.with_rules(feeds, self._rules) if self._found else feeds
        return feeds | self._thresholds

    def read(self, outputs: Mapping[str, np.ndarray], image: int, batch: int) -> Observation:
        others = tensors_of(outputs, self._others, image, batch)
        if self.kept and self._found:
            detections = self.kept.read(outputs, image).scaled(self._found.stretch)
            return observed_as_exported(detections, others)
        columns = 4 + self._found.decoded.columns.rotated if self._found else None
        if broken := broken_invariant(outputs, image, columns):
            nothing = Detections(np.zeros((0, columns or 4)), np.zeros(0), np.zeros(0, int))
            return Observation(nothing, tensors=others, broken=broken)
        detections = Detections.from_outputs(outputs, image).scaled(self._to_pixels)
        if (
            not self._knows_units
            and 0 < np.abs(detections.boxes[:, :4]).max(initial=0) < _NORMALISED
        ):
            raise InputError(
                "the boxes are normalised, and the file is too old to say how: "
                "compare it with its original, or convert it again"
            )
        overflow = int(outputs["num_overflow"][image, 0]) if "num_overflow" in outputs else None
        return Observation(detections, tensors=others, overflow=overflow)


class ConvertedSource(Source):
    """Its ONNX function, then the native op on the same tensors. FP16 and INT8 are simulated."""

    def __init__(
        self,
        model: onnx.ModelProto,
        found: Recognition | None = None,
        *,
        file: str = "",
        runner: str = "both",
        units: Units = None,
    ) -> None:
        record = Record.of(model)
        self.model, self.op = model, the_nms_op(model, found, record.keep_outputs)
        rules = replace(found.rules, **record.overrides) if found else rules_of(self.op.values)
        self._outputs, self._inputs = _Outputs(model, rules, found, units), OpInputs(self.op)
        node = self.op.node
        self._overflow = node.output[5] if len(node.output) > 5 else ""
        self.sides = cpu_sides(model, filter(None, [self._overflow]), runner != "native")
        self._judged = {"both": (0, 1), "function": (0,), "native": (1,)}[runner]
        self.names = [self.sides[index].name for index in self._judged]

        image, kept = ImageInput.find(model), self._outputs.kept
        declared = declared_shape(max(fed_inputs(model), key=lambda one: len(declared_shape(one))))
        self.batch = declared[0] if declared and isinstance(declared[0], int) else 1
        is_free = not kept or kept.lists[0].batched
        if found and isinstance(found.batch, int):
            self.batch = found.batch
        elif image and image.is_dynamic(0) and is_free:
            self.batch = None
        self.is_resizable = True
        self.facts = Facts(
            file, "the converted model", f"{this_cpu()} with {chosen_variant()} kernels",
            precision_of(model, model), rules, model, self.op.values["box_kind"] == "rotated",
            found.class_count if found else self._inputs.class_count(model),
            "table" if self.op.op is NMS else "maps",
        )  # fmt: skip

    def observe(self, group: Group, as_reference: bool = False) -> list[list[Observation]]:
        results: list[list[Observation]] = [[] for _ in self._judged]
        for feeds, batch, count in group.batches(self.batch):
            given = self._outputs.completed(feeds)
            runs = [self.sides[0].run(given)]
            given = runs[0] | given
            runs += [self.sides[1].run(given)] if 1 in self._judged else []
            for side, observations in zip(self._judged, results, strict=True):
                observations += [self._read(runs[side], image, batch) for image in range(count)]
            last = results[-1][-count:]
            results[-1][-count:] = self._before_nms(last, given | runs[-1], as_reference)
        return results

    def _read(self, outputs: Mapping[str, np.ndarray], image: int, batch: int) -> Observation:
        read = self._outputs.read(outputs, image, batch)
        if read.overflow is None and self._overflow in outputs:
            return replace(read, overflow=int(outputs[self._overflow][image, 0]))
        return read

    def _before_nms(
        self, observations: list[Observation], tensors: Mapping[str, np.ndarray], as_reference: bool
    ) -> list[Observation]:
        inputs, rules = self._inputs, rules_of(self.op.values)
        every = inputs.anchors(tensors)
        results = []
        for image, (one, anchors) in enumerate(zip(observations, every, strict=False)):
            decoded, has_nan = None, inputs.have_nan(tensors, image)
            if as_reference:
                decoded = inputs.decoded(tensors, image, lowest_candidate(rules), one.detections)
            # Of several labels for an anchor, this counts only the best.
            passing = int((anchors.scores > rules.score_threshold + 1e-6).sum())
            results.append(
                replace(one, decoded=decoded, anchors=anchors, candidates=passing, has_nan=has_nan)
            )
        return results


class EngineSource(Source):
    """It shows nothing ahead of NMS."""

    names, may_fail = (ENGINE_SIDE,), True

    def __init__(
        self,
        open_runner: Callable[[], Any],
        model: onnx.ModelProto,
        rules: NmsRules,
        precision: str,
        found: Recognition | None = None,
        file: str = "",
        units: Units = None,
        profile: Profile | None = None,
    ) -> None:
        """`model` is the one that it was built from, or only its interface."""
        self._open_runner, self._outputs = open_runner, _Outputs(model, rules, found, units)
        image, gpu = ImageInput.find(model), find_gpu()
        self.batch = image.shape[0] if image else 1
        if found and isinstance(found.batch, int):
            self.batch = found.batch
        self._most_images = self.batch
        if image and profile and image.name in profile:
            least, self._most_images = profile[image.name].min[0], profile[image.name].max[0]
            # The checks of a free batch take one, two and three images.
            is_free = least == 1 and self._most_images > 2
            self.batch = None if is_free else max(least, min(self._most_images, 2))
            self.size_limits = image_sizes(profile, image)
            self.is_resizable = bool(self.size_limits)
        runs_on = f"TensorRT, {gpu.name} (sm_{gpu.architecture})" if gpu else "TensorRT"
        self.facts = Facts(file, "the engine", runs_on, precision, rules, model)

    def open(self, active: contextlib.ExitStack) -> None:
        self.sides = [Side.of(active.enter_context(self._open_runner()), self.facts.interface)]

    def observe(self, group: Group, as_reference: bool = False) -> list[list[Observation]]:
        observations, size = [], self.batch or min(len(group.items), self._most_images)
        for feeds, batch, count in group.batches(size):
            outputs = self.sides[0].run(self._outputs.completed(feeds))
            observations += [self._outputs.read(outputs, image, batch) for image in range(count)]
        return [observations]
