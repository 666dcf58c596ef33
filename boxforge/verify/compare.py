"""Gives a cause to each detection that only one side has.

A difference is borderline if NMS could have produced it from the original's own pre-NMS boxes and
scores, moved by no more than the tolerance. That covers thresholds, ties and their knock-ons.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from boxforge.detections import Decoded, Detections
from boxforge.rules import NmsRules
from boxforge.verify.excuses import Excuses, as_candidates, may_tie_in_class, row_of, tie_for
from boxforge.verify.matching import Pair, allowed_distance, corner_distance, match
from boxforge.verify.tolerance import Tolerance

BORDERLINE, OUTLIER, INVALID = "borderline", "outlier", "invalid"
#: The causes that a run may have in small numbers.
BOUNDED = (BORDERLINE, OUTLIER)


@dataclass(frozen=True)
class Difference:
    #: moved, rescored, class changed, extras changed, missing, extra, invalid, or one of BOUNDED.
    cause: str
    detail: str
    #: The rows that it is about, among the reference's detections and among the other side's.
    reference: int | None = None
    found: int | None = None


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    differences: list[Difference]

    @property
    def has_faults(self) -> bool:
        return any(one.cause not in BOUNDED for one in self.differences)


def compare(
    reference: Detections,
    found: Detections,
    decoded: Decoded | None,
    rules: NmsRules,
    tolerance: Tolerance,
) -> Comparison:
    """`decoded` is the reference before NMS. Without it, each side's own detections stand in."""
    strict = _compare(reference, found, decoded, rules, tolerance)
    if not strict.has_faults or not tolerance.outlier_share:
        return strict
    if _compare(reference, found, decoded, rules, tolerance.for_outliers()).has_faults:
        return strict
    differences = [
        one if one.cause == BORDERLINE else replace(one, cause=OUTLIER)
        for one in strict.differences
    ]
    return Comparison(strict.pairs, differences)


def _compare(
    reference: Detections,
    found: Detections,
    decoded: Decoded | None,
    rules: NmsRules,
    tolerance: Tolerance,
) -> Comparison:
    pairs = match(reference, found, tolerance)
    missing = sorted(set(range(len(reference))) - {pair.reference for pair in pairs})
    extra = sorted(set(range(len(found))) - {pair.found for pair in pairs})
    judge = Excuses(found, decoded or as_candidates(reference), rules, tolerance)
    mirror = (
        None if decoded or not extra else Excuses(reference, as_candidates(found), rules, tolerance)
    )

    differences = []
    for index in extra:
        one, partner = row_of(found, index), None
        if len(judge.anchors_of(one)):
            objection = judge.objection_to_keeping(index)
            detail = objection or "is a candidate of the original's that a tie let through"
            cause = "extra" if objection else BORDERLINE
        elif mirror and (tie := tie_for(one, mirror, reference.take(np.array(missing, int)))):
            cause, detail = BORDERLINE, tie
        else:
            cause, detail, partner = _alteration(one, reference, missing, tolerance)
            missing = [other for other in missing if other != partner]
        differences.append(Difference(cause, f"{_name(one)} {detail}", partner, index))
    for index in missing:
        one = row_of(reference, index)
        excuse = judge.excuse_for_dropping(one)
        if mirror and not excuse and may_tie_in_class(one, found.take(np.array(extra)), tolerance):
            excuse = "may tie with another class"
        detail = excuse or "is only in the original's detections"
        differences.append(
            Difference(BORDERLINE if excuse else "missing", f"{_name(one)} {detail}", index)
        )
    differences += [
        Difference(
            "extras changed",
            f"{_name(row_of(found, pair.found))} does not have its anchor's extras",
            pair.reference,
            pair.found,
        )
        for pair in pairs
        if not judge.has_its_extras(pair.found, reference, pair.reference)
    ]
    return Comparison(pairs, differences)


def _alteration(
    one: Detections, reference: Detections, missing: list[int], tolerance: Tolerance
) -> tuple[str, str, int | None]:
    """What became of which missing detection to give this one, which the original never had."""
    lost = reference.take(np.array(missing, int))
    distance = corner_distance(lost.boxes, one.boxes)
    same_box = distance <= allowed_distance(lost.boxes, tolerance)
    same_score = np.abs(lost.scores - one.scores) <= tolerance.score
    same_class = lost.classes == one.classes
    for cause, fits, detail in [
        ("class changed", same_box & ~same_class, "was class {label}"),
        ("rescored", same_box & ~same_score, "scored {score:.4f}"),
        ("moved", same_class & same_score, "has a corner {distance:.3g} px from the original's"),
    ]:
        if fits.any():
            best = int(np.where(fits, distance, np.inf).argmin())
            facts = {"label": lost.classes[best], "score": lost.scores[best]}
            return cause, detail.format(distance=distance[best], **facts), missing[best]
    return "extra", "is none of the original's candidates", None


def _name(one: Detections) -> str:
    box = ", ".join(f"{value:.4g}" for value in one.boxes[0])
    return f"class {one.classes[0]}, score {one.scores[0]:.4f}, box ({box})"
