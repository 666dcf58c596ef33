"""Puts two runners' `det_*` outputs before the judge that `verify` uses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from boxforge.detections import Detections
from boxforge.rules import NmsRules
from boxforge.verify.compare import INVALID, Comparison, Difference
from boxforge.verify.invariants import broken_invariant
from boxforge.verify.judging import Judge
from boxforge.verify.sides import Facts, Observation
from boxforge.verify.tolerance import TOLERANCES, Tolerance
from boxforge.verify.verdict import SideTotals, Verdict

Outputs = Mapping[str, np.ndarray]


class OutputsJudge:
    """`compare` judges an image, and `count` adds it to `verdict`."""

    def __init__(
        self,
        side: str,
        rules: NmsRules,
        precision: str,
        tolerance: Tolerance | None = None,
        to_pixels: Sequence[float] = (1, 1),
    ) -> None:
        tolerance = tolerance or TOLERANCES[precision]
        self._facts = Facts("", side, "", precision, rules, onnx.ModelProto())
        self._judge, self._to_pixels = Judge(self._facts, rules, tolerance), to_pixels
        self.totals = SideTotals(side)
        self.verdict = Verdict(precision, rules, "", "", [self.totals], [], tolerance=tolerance)

    def observe(self, outputs: Outputs, image: int) -> Observation:
        if broken := broken_invariant(outputs, image):
            nothing = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
            return Observation(nothing, broken=broken)
        overflow = int(outputs["num_overflow"][image].max()) if "num_overflow" in outputs else None
        detections = Detections.from_outputs(outputs, image).scaled(self._to_pixels)
        return Observation(detections, overflow=overflow)

    def compare(self, expected: Observation, actual: Observation) -> Comparison:
        if expected.broken:
            invalid = Difference(INVALID, f"in the reference's outputs, {expected.broken}")
            return Comparison([], [invalid])
        return self._judge.compare(expected, actual, self._facts)

    def count(
        self, image: str, expected: Observation, actual: Observation, comparison: Comparison
    ) -> None:
        self._judge.count(image, expected, actual, self._facts, self.totals, comparison)
        self.verdict.images += 1
        self.verdict.reference_detections += len(expected.detections)
        self._judge.count_reference(expected, self.verdict.reference_filled)
