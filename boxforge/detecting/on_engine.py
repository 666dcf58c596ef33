"""Runs a TensorRT engine, under such rules as can still be changed once it is built."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from boxforge.artifact.model import Record
from boxforge.artifact.profiles import ShapeRange, image_sizes
from boxforge.detecting.network import Arrays, Network
from boxforge.detecting.units import pixel_at_the_op, scale_after_the_op
from boxforge.engine.stored import StoredEngine
from boxforge.errors import BoxforgeError, InputError, reason_of
from boxforge.feeding import PreprocessingLike, Request, Resolved, resolve_preprocessing
from boxforge.feeding.request import Source
from boxforge.graph.extract import part_of
from boxforge.graph_rewrite.detector.nms.run_time_rules import Element, with_rules, with_values
from boxforge.models import ImageInput, class_names, open_session, run_on, sample_feeds
from boxforge.ops.nms_common import DETECTIONS, THRESHOLD_INPUTS
from boxforge.rules import NmsRules

_THRESHOLDS = [one.name for one in THRESHOLD_INPUTS]


class EngineBackend:
    def __init__(
        self, path: Path, preprocessing: PreprocessingLike, overrides: Mapping[str, Any]
    ) -> None:
        stored = StoredEngine.at(path)
        self._least_rows = {name: one.min[0] for name, one in stored.profile.items() if one.min}
        self.model, self.notes = stored.model, list[str]()
        built = _built_rules(stored)
        self.description = f"a TensorRT engine in {stored.precision.upper()}"
        self.resolved = _resolved(stored, preprocessing)
        image = self.resolved.image or ImageInput.of(self.model)
        blank = sample_feeds(self.model, image)

        network = Network(self.model) if self.model.graph.node else None
        self._fed = {name: Element(name, 0) for name in _THRESHOLDS if name in blank}
        self._fed |= _rule_elements(network, blank) if network else {}
        self.rules = _changed(built, overrides, self._fed)
        self._filters = self.rules.score_threshold > built.score_threshold
        self.unused_inputs = {one.input for one in self._fed.values()}
        stored.check_runs_here()

        recorded = Record.of(self.model).box_units
        self.pixel = None if recorded is None else np.array(recorded)
        self.class_count = len(class_names(self.model))
        if network:
            operands = network.operands(blank)
            self.class_count = network.class_count(operands)
            self.pixel = pixel_at_the_op(network, image, blank, operands)
            self.pixel = self.pixel * scale_after_the_op(network, blank)
        elif recorded is None:
            self.notes.append("the boxes are pixels or fractions, as the first ones suggest")

        with contextlib.ExitStack() as opened:
            with _engine_errors():
                self._runner = opened.enter_context(stored.runner())
            outputs = self.run(blank)
            self._opened = opened.pop_all()
        self.rotated = outputs["det_boxes"].shape[-1] == 5
        if "num_overflow" not in outputs and built.suppression != "none":
            most = network.most_candidates(operands) if network else math.inf
            if most > built.max_candidates:
                self.notes.append(
                    f"no image has over {built.max_candidates} candidates: only an engine "
                    "converted with --extra-outputs tells"
                )

    def run(self, feeds: Arrays) -> dict[str, np.ndarray]:
        given = {
            name: np.resize(one, (self._least_rows[name], *one.shape[1:]))
            if one.ndim and len(one) < self._least_rows.get(name, 0)
            else one
            for name, one in with_rules(feeds, self._fed, self.rules).items()
        }
        with _engine_errors():
            results = self._runner.infer(given, check_inputs=False)
        # TensorRT's runner reuses its buffers.
        outputs = {
            one.name: np.array(results[one.name]) for one in DETECTIONS if one.name in results
        }
        scores, counts = outputs["det_scores"], outputs["num_dets"]
        in_use = np.arange(scores.shape[1]) < counts
        if not all(np.isfinite(outputs[n][in_use]).all() for n in ("det_boxes", "det_scores")):
            raise BoxforgeError("the engine gave NaN or infinity: check it with `verify`")
        # No box suppresses a better one, so cutting the list short is as good as the stricter rule.
        # The engine's own threshold is not applied again: it compared logits, ahead of rounding.
        if self._filters:
            counts = (in_use & (scores > np.float32(self.rules.score_threshold))).sum(1)[:, None]
        return outputs | {"num_dets": np.minimum(counts, self.rules.max_det)}

    def close(self) -> None:
        self._opened.close()


def _built_rules(stored: StoredEngine) -> NmsRules:
    if not stored.rules:
        raise InputError(f"{stored.path} was not built from a recognised detector")
    if Record.of(stored.model).keep_outputs:
        raise InputError(
            f"{stored.path} was built with --keep-outputs, so its layout is the original's own: "
            "give its model.onnx, or convert without that flag"
        )
    return stored.rules


def _resolved(stored: StoredEngine, preprocessing: PreprocessingLike) -> Resolved:
    """At a size that the engine takes."""
    image = ImageInput.of(stored.model)
    if limits := image_sizes(stored.profile, image):
        resolved = resolve_preprocessing(stored.model, preprocessing)
    elif stored.input_shape:
        size = [stored.input_shape[axis] for axis in image.size_axes]
        request = Request((*Request.of(preprocessing).sources, Source("as built", {"size": size})))
        resolved, limits = resolve_preprocessing(stored.model, request), [tuple(size)] * 2
    else:
        return resolve_preprocessing(stored.model, preprocessing)
    least, most = limits
    if not ShapeRange(least, least, most).holds(resolved.spec.size or ()):
        sizes = " to ".join(dict.fromkeys(f"{width}x{height}" for height, width in limits))
        raise InputError(
            f"the engine takes only {sizes}: for another size, convert with --input-size, or give "
            "its model.onnx"
        )
    return resolved


def _rule_elements(network: Network, blank: Arrays) -> dict[str, Element]:
    """The values of the model's inputs that are its thresholds and its limit."""
    node, model = network.nms.node, network.model
    limits = [n for n in model.graph.node if n.op_type == "Min" and n.input[0] == node.output[0]]
    tensors = {"max_det": limits[0].input[1]} if limits else {}
    if network.nms.values["thresholds"] == "inputs":
        tensors |= zip(_THRESHOLDS, node.input[-2:], strict=True)
    elements = {}
    for rule, tensor in tensors.items():
        part = part_of(model, [tensor])
        for name in (one.name for one in part.graph.input):
            session, zeros = open_session(part), {name: np.zeros_like(blank[name])}
            for element in (Element(name, at) for at in range(blank[name].size)):
                if run_on(session, with_values(zeros, {element: 1}))[tensor].any():
                    elements[rule] = element
    return elements


def _changed(built: NmsRules, overrides: Mapping[str, Any], fed: Mapping[str, Element]) -> NmsRules:
    for name, value in overrides.items():
        own = getattr(built, name)
        is_stricter = {"score_threshold": value > own, "max_det": value < own}.get(name, False)
        if value == own or is_stricter or (name in fed and name in _THRESHOLDS):
            continue
        advice = " --threshold-inputs" if name in _THRESHOLDS else " that rule"
        limit = {"score_threshold": ", and can only be raised", "max_det": ", and can only be cut"}
        raise InputError(
            f"{name} cannot be {value}: it is built into the engine as {own}{limit.get(name, '')}. "
            f"Give its model.onnx, or convert with{advice}"
        )
    return replace(built, **overrides)


@contextlib.contextmanager
def _engine_errors() -> Iterator[None]:
    try:
        yield
    except BoxforgeError:
        raise
    except Exception as error:  # Polygraphy's and TensorRT's errors have no common base.
        raise BoxforgeError(f"the engine failed to run: {reason_of(error)}") from None
