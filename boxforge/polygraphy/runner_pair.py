"""Matches the detections of two runners image by image, and keeps the totals."""

from __future__ import annotations

import math
from collections import Counter

from polygraphy.logger import G_LOGGER, LogMode

from boxforge.calib.recall import Recall
from boxforge.detections import Detections
from boxforge.polygraphy.criteria import Criteria
from boxforge.polygraphy.outputs import (
    Arrays,
    put_in_order,
    wrong_layout,
)
from boxforge.rules import NmsRules
from boxforge.verify.compare import BOUNDED, Comparison, compare
from boxforge.verify.invariants import broken_invariant
from boxforge.verify.verdict import SideTotals

_DIFFERENCES_SHOWN = 5
_NO_RULES = NmsRules(-math.inf, 1.0, 1 << 30, 1 << 30, suppression="none", multi_label=True)


class RunnerPair:
    def __init__(self, criteria: Criteria) -> None:
        self._criteria, self._limit = criteria, criteria.tolerance
        self._rules = criteria.rules or _NO_RULES
        self._totals, self._images, self._expected, self._has_failed = SideTotals(""), 0, 0, False
        #: Empty, and so false, while the totals fail. Polygraphy has no call for the end of a run,
        #: so every iteration's result holds this one list, which it reads and saves at the end.
        self.verdict: list[str] = []

    def compare(self, first: Arrays, second: Arrays) -> bool:
        if problem := _unlike(first, second):
            log_result(False, problem)
            passed = False
        else:
            images = [self._compare_image(first, second, n) for n in range(len(first["num_dets"]))]
            passed = all(images)
        self._has_failed |= not passed
        failures = list(self._totals.failures(self._expected, self._limit))
        for failure in failures:
            G_LOGGER.error(f"Over the {self._images} images so far, {failure}")
        is_unchecked = not (self._totals.matched or self._has_failed or failures)
        if is_unchecked:
            G_LOGGER.warning(
                "No detections so far, so nothing was checked. The comparison fails unless a later "
                "image has some: feed real images, with --boxforge-images or ImageLoader"
            )
        self.verdict[:] = [] if failures or is_unchecked else ["passed"]
        return passed

    def _compare_image(self, first: Arrays, second: Arrays, image: int) -> bool:
        label = f"Image {self._images}"
        self._images += 1
        for role, outputs in ("first", first), ("second", second):
            if put_in_order(outputs, image):
                G_LOGGER.warning(f"The {role} runner's rows are not by score", mode=LogMode.ONCE)
            if broken := broken_invariant(outputs, image):
                log_result(False, f"{label} | invalid: in the {role} runner's outputs, {broken}")
                return False
        due, found = (
            Detections.from_outputs(one, image).scaled(self._criteria.to_pixels)
            for one in (first, second)
        )
        comparison = compare(due, found, None, self._rules, self._limit)
        # INT8 is judged by its totals alone.
        passed = not comparison.has_faults or bool(self._limit.least_recall)
        self._report(label, comparison, passed)
        if passed:
            self._add(label, due, found, comparison)
        return passed

    def _add(self, label: str, due: Detections, found: Detections, comparison: Comparison) -> None:
        totals, threshold = self._totals, max(self._rules.score_threshold, 0)
        totals.add(label, len(found), comparison, self._limit)
        self._expected += len(due)
        if self._limit.least_recall:
            totals.recall = totals.recall or Recall(threshold)
            totals.reverse_recall = totals.reverse_recall or Recall(threshold)
            totals.recall.add(due, found)
            totals.reverse_recall.add(found, due)

    def _report(self, label: str, comparison: Comparison, passed: bool) -> None:
        pairs, causes = comparison.pairs, Counter(one.cause for one in comparison.differences)
        counts = [f"{len(pairs)} matched", *(f"{n} {cause}" for cause, n in causes.items())]
        line = f"{label} | {', '.join(counts)}, at {self._criteria.precision.upper()} tolerances"
        if pairs:
            box, score = max(p.box_drift for p in pairs), max(p.score_drift for p in pairs)
            line += f" | matches within {box:.2g} px and {score:.2g} in score"
        if not (pairs or causes):
            return G_LOGGER.info(f"{label} | no detections on either side")
        log_result(passed, line)
        if not passed:
            faults = [one for one in comparison.differences if one.cause not in BOUNDED]
            for one in faults[:_DIFFERENCES_SHOWN]:
                G_LOGGER.error(f"    {one.cause}: {one.detail}")
            if not self._criteria.rules:
                G_LOGGER.warning(
                    "The NMS rules are not known, so a box at a threshold counts as a fault: "
                    "give the converted model",
                    mode=LogMode.ONCE,
                )


def _unlike(first: Arrays, second: Arrays) -> str | None:
    for role, outputs in ("first", first), ("second", second):
        if problem := wrong_layout(outputs):
            return f"The {role} runner gives no detections: {problem}"
    shapes = [one["det_boxes"].shape for one in (first, second)]
    if shapes[0][::2] != shapes[1][::2]:
        return f"det_boxes has shape {list(shapes[1])}, not {list(shapes[0])}"
    if ("det_extras" in first) != ("det_extras" in second):
        return "Only one side has the output det_extras"
    return None


def log_result(passed: bool, line: str) -> None:
    if passed:
        G_LOGGER.finish(f"PASSED | {line}")
    else:
        G_LOGGER.error(f"FAILED | {line}")
