"""NMS on one list of boxes: in the CPU library, and for float64 boxes with their own precision."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from boxforge.errors import BoxforgeError
from boxforge.native.cpu import cpu_library, native_array
from boxforge.native.float64_iou import LONGEST_SIDE, SHORTEST_SIDE, unwound
from boxforge.native.float64_suppression import ROUNDING, Contest, sides_of
from boxforge.native.library import address_of, last_error
from boxforge.ops import NMS

#: A box whose overlaps float32 could move by more is kept from the kernel.
_WIDEST_MARGIN = 2e-3


@dataclass(frozen=True)
class ListRules:
    iou_threshold: float
    max_det: int
    overlap: str
    suppression: str


def float32_nms(
    boxes: np.ndarray, scores: np.ndarray, groups: np.ndarray | None, floor: float, rules: ListRules
) -> np.ndarray:
    """The indices that are kept. Boxes and scores are float32, and groups int32."""
    boxes, scores, kept = native_array(boxes), native_array(scores), np.empty(rules.max_det, "i8")
    library = cpu_library()
    found = library.bf_cpu_nms(
        *(address_of(boxes), address_of(scores), None if groups is None else address_of(groups)),
        *(*boxes.shape, rules.iou_threshold, floor, rules.max_det),
        *(_choice("overlap", rules.overlap), _choice("suppression", rules.suppression)),
        address_of(kept),
    )
    if found < 0:
        raise BoxforgeError(last_error(library))
    return kept[:found].copy()


@np.errstate(all="ignore")
def float64_nms(
    boxes: np.ndarray, scores: np.ndarray, groups: np.ndarray | None, floor: float, rules: ListRules
) -> np.ndarray:
    """The same for float64 boxes, which may lie anywhere.

    The kernel runs either side of the threshold, by as much as float32 can move an overlap.
    Where the two results agree, rounding has had no say. The rest is decided in float64.
    """
    entering = np.isfinite(boxes).all(axis=1) & np.isfinite(scores) & (scores > np.float32(floor))
    indices = np.flatnonzero(entering)
    boxes, scores = np.asfortranarray(boxes[indices]), scores[indices]
    groups = None if groups is None else groups[indices]
    rounded, errors = _rounded(boxes)
    threshold = rules.iou_threshold
    if rules.suppression == "none" or threshold == 1:
        return indices[float32_nms(np.zeros_like(rounded), scores, groups, floor, rules)]
    margin = min(errors.max(initial=0), _WIDEST_MARGIN, threshold)
    unsure = ~(errors <= margin)
    rounded[unsure] = 0

    def either_side(max_det: int) -> list[np.ndarray]:
        limits = threshold - margin, min(threshold + margin, 1)
        sides = (replace(rules, iou_threshold=limit, max_det=max_det) for limit in limits)
        return [float32_nms(rounded, scores, groups, floor, side) for side in sides]

    below, above = either_side(rules.max_det)
    if not unsure.any() and np.array_equal(below, above):
        return indices[below]
    if rules.max_det < len(boxes):
        below, above = either_side(len(boxes))
    votes = np.bincount(np.concatenate([below, above]), minlength=len(boxes))
    order = np.argsort(-scores, kind="stable")
    ranked_groups = None if groups is None else groups[order]
    contest = Contest(boxes.T.take(order, axis=1).T, ranked_groups, threshold, rules.overlap)
    unsure |= votes == 1
    kept = contest.corrected(votes[order] > 0, unsure[order], rules.suppression == "greedy")
    return indices[order[kept][: rules.max_det]]


@functools.cache
def _choice(name: str, value: str) -> int:
    attribute = NMS.attribute(name)
    return attribute.choices.index(attribute.check(value))


def _rounded(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes in float32, around the origin, and the most that float32 moves their overlaps."""
    shorter, longer = sides_of(boxes)
    has_area = shorter > 0
    moved, places = boxes.copy("F"), 2 if boxes.shape[1] == 5 else 4
    if len(sample := boxes[np.flatnonzero(has_area)[:: len(boxes) // 64 + 1], :2]):
        moved[:, :places] -= np.tile(np.sort(sample, axis=0)[len(sample) // 2], places // 2)
    moved[:, 4:] = unwound(np, boxes[:, 4:])
    moved[~has_area] = 0
    # Each of two boxes has four edges, which rounding moves by 2^-24 of their distance.
    shift = abs(moved[:, :places]).max(axis=1) * 2.0**-24
    errors = (8 * shift + ROUNDING * longer) / shorter
    errors[(shorter < SHORTEST_SIDE) | (longer > LONGEST_SIDE)] = np.inf
    return moved.astype(np.float32, "C"), np.where(has_area, errors, 0)
