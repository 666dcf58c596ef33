"""Holds one side's observation of an image against the reference's."""

from __future__ import annotations

import numpy as np

from boxforge.calib.budget.recall import Recall
from boxforge.rules import NmsRules
from boxforge.verify.before_nms import AnchorTotals
from boxforge.verify.compare import INVALID, Comparison, Difference, compare
from boxforge.verify.filled import Filled, count_candidates
from boxforge.verify.own_rules import broken_rule, is_inside_out
from boxforge.verify.sides import Facts, Observation
from boxforge.verify.tolerance import Tolerance
from boxforge.verify.verdict import SideTotals


class Judge:
    def __init__(self, reference: Facts, rules: NmsRules, tolerance: Tolerance) -> None:
        self.rules, self.tolerance, self._reference = rules, tolerance, reference

    def __call__(
        self, image: str, due: Observation, got: Observation, facts: Facts, totals: SideTotals
    ) -> Comparison:
        comparison = self.compare(due, got, facts)
        self.count(image, due, got, facts, totals, comparison)
        return comparison

    def compare(self, due: Observation, got: Observation, facts: Facts) -> Comparison:
        if broken := got.broken or self._broken(due, got, facts):
            return Comparison([], [Difference(INVALID, broken)])
        if due.broken:  # That is the reference's failure, and leaves nothing to compare with.
            return Comparison([], [])
        return compare(due.detections, got.detections, due.decoded, self.rules, self.tolerance)

    def count(
        self,
        image: str,
        due: Observation,
        got: Observation,
        facts: Facts,
        totals: SideTotals,
        comparison: Comparison,
    ) -> None:
        rules, limit = self.rules, self.tolerance
        totals.add(image, len(got.detections), comparison, limit)
        if limit.least_recall and not (comparison.is_invalid or due.broken):
            totals.weak.add(due.detections, got.detections)
            totals.recall = totals.recall or Recall(rules.score_threshold)
            totals.reverse_recall = totals.reverse_recall or Recall(rules.score_threshold)
            totals.recall.add(due.detections, got.detections)
            totals.reverse_recall.add(got.detections, due.detections)
        totals.bias.add(due.detections, got.detections, comparison.pairs, limit)
        # Without suppression, the cap loses nothing that would have been kept.
        totals.overflowed_images += bool(got.overflow) and rules.suppression != "none"
        self._count_limits(got, due, facts.rules, totals.filled)
        is_alike = facts.anchor_space == self._reference.anchor_space
        if due.anchors and got.anchors and is_alike and facts.rotated == self._reference.rotated:
            totals.anchors = totals.anchors or AnchorTotals()
            agree = totals.anchors.add(
                image, due.anchors, got.anchors, rules.score_threshold, limit
            )
            totals.faulty_images_that_agree += agree and comparison.has_faults

    def count_reference(self, due: Observation, filled: Filled) -> None:
        self._count_limits(due, due, self.rules, filled)

    def _count_limits(
        self, own: Observation, due: Observation, rules: NmsRules, filled: Filled
    ) -> None:
        """An engine does not show its candidates, and has about as many as the reference."""
        candidates = None if rules.multi_label else own.candidates
        if candidates is None:
            candidates = count_candidates(due.decoded, rules)
        filled.add(len(own.detections), candidates, bool(own.overflow), rules)

    def _broken(self, due: Observation, got: Observation, facts: Facts) -> str | None:
        """The invariants that need to know the other side."""
        theirs, ours, count = due.detections, got.detections, self._reference.class_count
        if got.has_nan and not due.has_nan:
            return "the boxes or scores ahead of NMS hold NaN"
        if len(ours) and len(theirs) and theirs.boxes.shape[1] != ours.boxes.shape[1]:
            return "one side's boxes are rotated, and the other's are upright"
        if count and (ours.classes >= count).any():
            return f"class {ours.classes.max()} is out of range, with {count} classes"
        if _are_probabilities(due) and not ((ours.scores >= 0) & (ours.scores <= 1 + 1e-6)).all():
            return "a score is out of the range from 0 to 1"
        if got.overflow == 0 and (got.candidates or 0) > facts.rules.max_candidates:
            return f"it had {got.candidates} candidates, over its cap, and reports no overflow"
        if 2 * is_inside_out(ours).sum() > len(ours) and not is_inside_out(theirs).any():
            return "most boxes have a negative width or height"
        # Elsewhere, each detection that breaks a rule is judged as an extra one.
        if self.tolerance.least_recall and (rule := broken_rule(ours, self.rules)):
            return None if broken_rule(theirs, self.rules) else rule
        return None


def _are_probabilities(due: Observation) -> bool:
    scores = due.anchors.scores if due.anchors else due.detections.scores
    return bool(len(scores)) and not np.any((scores < 0) | (scores > 1))
