"""A model as it was exported, in onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from polygraphy.backend.onnxrt import OnnxrtRunner

from boxforge.calib import precision_of, with_explicit_rounding
from boxforge.detections import Decoded, Detections, scaled_boxes
from boxforge.errors import InputError
from boxforge.graph_rewrite import Recognition
from boxforge.graph_rewrite.detector.levels import joined
from boxforge.models import element_type, fed_inputs, open_session, with_outputs
from boxforge.oracle.nms import candidates, nms
from boxforge.rules import NmsRules
from boxforge.verify.before_nms import Anchors
from boxforge.verify.reference import Reference
from boxforge.verify.runners import Side
from boxforge.verify.sides.source import (
    Facts,
    Group,
    Observation,
    Source,
    lowest_candidate,
    observed_as_exported,
    tensors_of,
    this_cpu,
)


class OriginalSource(Source):
    """It runs one batch of its own size at a time, since many exports get a larger one wrong."""

    def __init__(
        self,
        model: onnx.ModelProto,
        found: Recognition,
        rules: NmsRules,
        *,
        file: str = "",
        anchor_space: str | None = None,
    ) -> None:
        """`anchor_space` is the other side's."""
        self.model, self.found = model, found
        self._head = head = None if anchor_space == "table" else found.head
        exposed = list(head.maps[: len(head.coding.strides)]) if head and head.cell_major else []
        exposed += [head.rescaling[1]] if head and head.rescaling else []
        self._reference = Reference(model, found, rules, exposed, lowest_candidate(rules))
        self.sides, self.names = [Side.of(self._reference.runner, model)], ["original"]
        self.batch = found.batch if isinstance(found.batch, int) else 1
        self.is_resizable = True
        self.facts = Facts(
            file, self._reference.description, this_cpu(), "fp32", rules, model,
            found.decoded.columns.rotated, found.class_count, "maps" if head else "table",
        )  # fmt: skip

    def observe(self, group: Group, as_reference: bool = False) -> list[list[Observation]]:
        observations = []
        for feeds, batch, count in group.batches(self.batch):
            tensors = self.sides[0].run(self.found.with_rules(feeds, self.facts.rules))
            observations += [self._observation(tensors, image, batch) for image in range(count)]
        return [observations]

    def _observation(
        self, tensors: Mapping[str, np.ndarray], image: int, batch: int
    ) -> Observation:
        expected, stretch = self._reference.expected(tensors, image), self.found.stretch
        decoded, every = expected.decoded, expected.every_anchor
        assert every is not None
        return Observation(
            expected.detections.scaled(stretch),
            replace(decoded, boxes=scaled_boxes(decoded.boxes, stretch)),
            self._as_the_op_has_them(every, decoded, tensors, image),
            tensors_of(tensors, self.found.other_outputs, image, batch),
            has_nan=bool(np.isnan(every.scores).any() or np.isnan(every.boxes).any()),
            export_faults=expected.export_faults,
        )

    def _as_the_op_has_them(
        self, every: Anchors, decoded: Decoded, tensors: Mapping[str, np.ndarray], image: int
    ) -> Anchors:
        unit = self.found.decoded.columns.pixels_per_unit
        every = replace(every, boxes=scaled_boxes(every.boxes, (1 / unit, 1 / unit)))
        if head := self._head:
            factors = np.array(head.scale)
            if head.rescaling:
                values = tensors[head.rescaling[1]]
                rows = np.broadcast_to(values, (*(1, 1, 1, *values.shape)[-3:-1], 4))
                own = rows[image % len(rows), 0, :2]
                factors = factors * (own if head.rescaling[0] == "Mul" else 1 / own)
            every = replace(every, boxes=scaled_boxes(every.boxes, list(1 / factors)))
            if head.cell_major:
                maps = head.maps[: len(head.coding.strides)]
                ordered = every.take(head.table_rows([tensors[one].shape[2:] for one in maps]))
                every = replace(ordered, indices=every.indices)
        if 0 < decoded.class_cap < len(every.scores):  # Only the best are sure to be within it.
            every = every.above(np.partition(every.scores, -decoded.class_cap)[-decoded.class_cap])
        return every


class OtherExportSource(Source):
    """A second file with the first one's outputs, such as another tool's FP16 version of it."""

    def __init__(self, stored: onnx.ModelProto, first: OriginalSource, file: str) -> None:
        open_session(stored)  # The rounded copy is all FP32, and would hide a clash of types.
        self._found, self.batch, self.is_resizable = first.found, first.batch, True
        runnable = joined(with_explicit_rounding(stored), first.found.joins)
        table = () if first.found.source_nms else first.found.decoded.table.names
        session = open_session(with_outputs(runnable, table), fuse_quantisers=False)
        self.sides = [Side.of(OnnxrtRunner(session, name="second model"), stored)]
        self.names = [self.sides[0].name]
        self.facts = replace(
            first.facts, file=file, description="the second model in onnxruntime", interface=stored,
            precision=precision_of(stored, first.model), anchor_space=None,
        )  # fmt: skip

    def observe(self, group: Group, as_reference: bool = False) -> list[list[Observation]]:
        found, rules, observations = self._found, self.facts.rules, []
        for feeds, batch, count in group.batches(self.batch):
            typed = found.with_rules(feeds, rules)
            for one in fed_inputs(self.facts.interface):
                typed[one.name] = typed[one.name].astype(element_type(one), copy=False)
            tensors = self.sides[0].run(typed)
            for image in range(count):
                try:
                    detections = self._detections(tensors, image)
                except (ValueError, IndexError):
                    raise InputError(
                        f"{self.facts.file} has the first model's outputs only in name"
                    ) from None
                others = tensors_of(tensors, found.other_outputs, image, batch)
                observations.append(observed_as_exported(detections.scaled(found.stretch), others))
        return [observations]

    def _detections(self, tensors: Mapping[str, np.ndarray], image: int) -> Detections:
        found, rules = self._found, self.facts.rules
        if found.source_nms:
            return found.source_nms.view.read(tensors, image)
        decoded = found.decoded.read(tensors, image)
        kept = nms(candidates(decoded, rules), rules)
        return (
            kept if decoded.extras is None else replace(kept, extras=decoded.extras[kept.anchors])
        )
