"""Crowded scenes, each made to take one of the CUDA kernels' ways, and arbitrary ones."""

import functools

import numpy as np

from benchmarks.workloads import chain
from boxforge.ops import NMS
from boxforge.oracle.overlap import polygon_iou, prob_iou
from tests.support.cases import (
    ROTATED,
    ROTATED_BOXES,
    UPRIGHT,
    Case,
    clustered_boxes,
    listed_case,
    random_case,
)


def _head(values, **options):
    """More candidates than one block has threads."""
    rules = {"max_det": 900, "iou_threshold": 0.25}
    options = {"grids": [(30, 32), (9, 13)], "batch": 1, "passing": 1} | options
    return random_case(11, rules | values, **options)


def _chain(length, rivals, **rules):
    return Case(ROTATED_BOXES | {"iou_threshold": 0.5} | rules, chain(length, rivals, 0), NMS)


def _squares(rng, count, side):
    """Their IoU is a ratio of small whole numbers, so it keeps clear of a threshold like 0.31."""
    corners = rng.integers(side, size=(count, 2))
    return np.hstack([corners, corners + 8]).astype(np.float32)


def _scattered(count, side, classes=1, **rules):
    rng = np.random.default_rng(count)
    rules = {"iou_threshold": 0.31, "score_threshold": 0.0} | rules
    return listed_case(rules, _squares(rng, count, side), rng.random((count, classes)))


#: By what they need of the kernels. The executor has 6 multiprocessors, and a GPU may differ.
CROWDS = {
    "greedy": lambda: _head(ROTATED, dtype=np.float16),
    "fast": lambda: _head(ROTATED | {"overlap": "probiou", "suppression": "fast"}),
    "capped": lambda: _head(UPRIGHT | {"max_det": 20, "max_candidates": 70}, batch=2),
    "limit for each class": lambda: _head(
        UPRIGHT | {"multi_label": 1, "max_per_class": 150, "max_candidates": 700}
    ),
    "chain": lambda: _chain(1100, 1, max_det=600),
    "more rivals than are listed": lambda: _chain(1300, 40),
    "max_det among the first ranks": lambda: _scattered(4200, 900, max_det=150),
    "deeper than the ranking": lambda: _scattered(2300, 30, max_det=100),
    "a shortlist": lambda: _scattered(1800, 200, 20, multi_label=1, max_det=40),
}
#: The workspace that commit 829bb29 asks for, which its engines store.
FIRST_WORKSPACES = {
    "greedy": 52_160,
    "fast": 60_656,
    "capped": 19_584,
    "limit for each class": 59_968,
    "chain": 38_016,
    "more rivals than are listed": 25_152,
    "max_det among the first ranks": 41_248,
    "deeper than the ranking": 23_488,
    "a shortlist": 290_176,
}


@functools.cache
def crowd(name):
    return CROWDS[name]()


@functools.cache
def arbitrary_crowd(seed):
    """Any density, order and rules. Some boxes are not finite, and some too far out for a half."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    count, classes = pick(255, 257, 1024, 1025, 1700, 3000, 5000), pick(1, 1, 2, 5)
    boxes = _squares(rng, count, pick(6, 25, 60, 150, 600))
    scores = rng.random((count, classes))
    order = pick("shuffled", "shuffled", "tied", "along x", "strided")
    if order == "tied":
        scores = np.ceil(scores * 3) / 3
    elif order == "along x":
        scores = (scores + boxes[:, :1]) / 1000
    elif order == "strided":  # No evenly spaced sample is like the rest.
        scores[:: pick(2, 3, 4)] /= 100
    boxes += pick(0, 0, -300, 60_000, 1 << 20)
    boxes[rng.random(count) < pick(0, 0, 0.05, 0.9), rng.integers(4)] = pick(np.nan, np.inf)
    rules = {
        "score_threshold": 0.0,
        "iou_threshold": pick(0.0, 0.11, 0.31, 0.71),
        "max_det": pick(1, 40, 130, 300, 1100, 4000),
        "max_candidates": pick(700, 2049, 6000, 6000),
        "max_per_class": pick(0, 0, 0, 3, 200),
        "suppression": pick("greedy", "greedy", "greedy", "fast", "none"),
        "class_agnostic": pick(0, 1),
        "multi_label": pick(0, 1),
    }
    return listed_case(rules, boxes, scores)


def chain_among_singles(links, singles, mixed, max_det):
    """The chain's links have more rivals than are listed, and the single boxes have none."""
    boxes, scores = (tensor[0] for tensor in chain(links, 40, 0))
    apart = np.column_stack([np.arange(singles) * 50, np.full((singles, 4), [-99, 9, 9, 0])])
    best = 0.9 if mixed else 0.29
    scores = np.append(scores, np.linspace(best, 0.28, singles))
    return listed_case(
        {"iou_threshold": 0.5, "max_det": max_det}, np.vstack([boxes, apart]), scores
    )


def _pairs_on_the_threshold(rng, count, measure, turn):
    """Boxes far apart, and for each the step after which its overlap with itself is a half."""
    boxes = clustered_boxes(rng, (count,)).astype(np.float64)
    boxes[:, :2] = np.stack(np.divmod(np.arange(count), 25), 1) * 90 + rng.random((count, 2))
    boxes[:, 4] *= turn
    low, high = np.zeros(count), np.full(count, 30.0)
    for _ in range(40):
        steps = np.outer(middle := (low + high) / 2, [0.8, 0.6, 0, 0, 0.01 * turn])
        is_over = measure(boxes, boxes + steps) > 0.5
        low, high = np.where(is_over, middle, low), np.where(is_over, high, middle)
    return boxes, steps


def on_the_threshold(seed):
    """A scene that rounding decides, so only the same arithmetic repeats a result."""
    rng, turn = np.random.default_rng(seed), seed % 3 - 1
    rules = {"overlap": ("iou", "probiou")[seed % 2], "max_det": 2000, "iou_threshold": 0.5}
    if turn < 0:
        return _head(ROTATED | rules)
    first, steps = _pairs_on_the_threshold(rng, 600, (polygon_iou, prob_iou)[seed % 2], turn)
    boxes = np.vstack([first, first + steps])
    if not turn:
        boxes = np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])
    return listed_case(rules, boxes, rng.uniform(0.3, 1, 1200))


def doubts_on_the_threshold(seed):
    """The same, where the better box of each pair has 35 rivals that a still better one removes."""
    first, steps = _pairs_on_the_threshold(np.random.default_rng(seed), 24, polygon_iou, 1)
    boxes = np.vstack([first + share * steps for share in [-1.4, *[-0.7] * 35, 0, 1]])
    return listed_case({"iou_threshold": 0.5}, boxes, np.linspace(0.9, 0.3, len(boxes)))
