"""Compares what rides along with a detection, such as mask coefficients or keypoints."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from boxforge.detections import Decoded, Detections
from boxforge.rules import NmsRules
from boxforge.verify.matching import Pair
from boxforge.verify.tolerance import Tolerance
from boxforge.verify.witness.candidates import sources_of


def with_other_extras(
    reference: Detections,
    found: Detections,
    pairs: Sequence[Pair],
    decoded: Decoded | None,
    rules: NmsRules,
    tolerance: Tolerance,
) -> list[Pair]:
    """The pairs whose found detection has the extras of no anchor that it could be.

    They may drift as a score does, in proportion to the largest of them.
    """
    if decoded and decoded.extras is not None:
        rows, anchors = sources_of(found, decoded, rules, tolerance)
        expected = decoded.extras[anchors]
    elif reference.extras is not None and reference.extras.size:
        rows = np.array([pair.found for pair in pairs], int)
        expected = reference.extras[[pair.reference for pair in pairs]]
    else:
        return []
    if found.extras is None or found.extras.shape[1:] != expected.shape[1:]:
        return list(pairs)
    allowed = tolerance.score * np.abs(expected).max(axis=1, initial=1)
    agree = np.abs(expected - found.extras[rows]).max(axis=1, initial=0) <= allowed
    right = set(rows[agree].tolist())
    return [pair for pair in pairs if pair.found not in right]
