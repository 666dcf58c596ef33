"""A steady error fails where a far wider scatter passes, and too few detections decide nothing."""

import re
from dataclasses import replace

import numpy as np
import pytest

from boxforge.calib.budget.recall import Recall
from boxforge.calib.plan import Budget, Plan
from boxforge.detections import Detections
from boxforge.rules import NmsRules
from boxforge.verify import Verdict
from boxforge.verify.judge.judging import Judge
from boxforge.verify.judge.tensors import compare_output, compare_tensor
from boxforge.verify.sides import Observation, SideInfo
from boxforge.verify.tolerance import TOLERANCES
from boxforge.verify.verdict import SideTotals

seeds = pytest.mark.parametrize("seed", range(4))


def objects(rng, count):
    """Each has a keypoint with its confidence, and a mask coefficient."""
    centres = 50 + 100 * np.stack(divmod(np.arange(count), 5), axis=1)
    boxes = np.hstack([centres, rng.uniform(30, 60, (count, 2)), rng.normal(size=(count, 1))])
    extras = np.hstack([centres + 5, rng.random((count, 1)), rng.normal(size=(count, 1))])
    return Detections(boxes, rng.uniform(0.7, 0.95, count), np.zeros(count, int), extras=extras)


def failures(precision, seed, fault=lambda found: found, images=8, count=25, scatter=1.0):
    rng, totals = np.random.default_rng(seed), SideTotals("side")
    info = SideInfo(precision=precision, rules=NmsRules())
    judge = Judge(info, TOLERANCES[precision])
    spread = scatter * (1 if precision == "int8" else 0.05)
    for _ in range(images):
        exact = objects(rng, count)
        found = replace(
            exact,
            boxes=exact.boxes + spread * rng.normal(0, [0.5, 0.5, 1, 1, 0.01], (count, 5)),
            scores=exact.scores + spread * rng.normal(0, 0.01, count),
            extras=exact.extras + spread * rng.normal(0, [0.5, 0.5, 0.02, 0.02], (count, 4)),
        )
        judge("image", Observation(exact), Observation(fault(found)), info, totals)
    verdict = Verdict(precision, info.rules, "", "", [totals], [], images, images * count)
    return " ".join(verdict.failures)


def changed(part, factor=1, shift=0):
    return lambda found: replace(found, **{part: getattr(found, part) * factor + shift})


@seeds
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_scatter_passes(precision, seed):
    assert failures(precision, seed) == ""


@seeds
def test_so_does_the_slight_bias_of_honest_int8(seed):
    slight = changed("boxes", [1, 1, 1.005, 1.014, 1], [0.15, -0.15, 0, 0, 0])
    assert failures("int8", seed, slight, images=24) == ""
    assert failures("int8", seed, changed("scores", shift=-0.02)) == ""


@seeds
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (changed("boxes", shift=[0.5, 0, 0, 0, 0]), "shifted right"),
        (changed("boxes", shift=[0, -0.5, 0, 0, 0]), "shifted up"),
        (changed("boxes", [1.008, 1, 1, 1, 1], [-2, 0, 0, 0, 0]), "outward in x"),
        (changed("boxes", [1, 1, 1.03, 1.03, 1]), "larger"),
        (changed("boxes", [1, 1, 1.04, 0.96, 1]), "wider"),
        (changed("boxes", shift=[0, 0, 0, 0, 0.035]), "turned"),
        (changed("scores", 0.955), "scores are lower"),
        (changed("extras", shift=[5, 0, 0, 0]), "extra value 0 is higher"),
    ],
)
def test_a_steady_error_fails_in_int8(fault, words, seed):
    assert words in failures("int8", seed, fault)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (changed("extras", [1, 1, 1, 1.08]), "extra value 3"),
        (changed("extras", shift=[0, 0.5, 0, 0]), "extra value 1 is higher"),
        (changed("extras", [1, 1, -1, 1], [0, 0, 1, 0]), "extra value 2 differs"),
    ],
)
def test_one_wrong_column_of_extras_fails_in_fp16_beside_large_ones(fault, words):
    assert words in failures("fp16", 0, fault, count=5, images=12)


def test_another_form_of_each_angle_is_no_bias():
    def turned(found):
        return replace(found, boxes=found.boxes[:, [0, 1, 3, 2, 4]] + np.eye(5)[4] * np.pi / 2)

    assert failures("int8", 0, turned) == ""


def test_a_shift_that_few_detections_leave_open_asks_for_more():
    shift = changed("boxes", shift=[0.5, 0, 0, 0, 0])
    said = [failures("int8", seed, shift, images=2, count=20) for seed in range(20)]
    assert any(re.search(r"cannot tell that from scatter. Give about \d+ more", s) for s in said)
    assert sum(not sentence for sentence in said) <= 4


def test_two_confident_detections_are_no_evidence():
    assert "Give about 18 more images" in failures("int8", 0, images=2, count=1)
    assert failures("int8", 0, images=20, count=1) == failures("fp16", 0, images=2, count=1) == ""


def test_a_lost_detection_raises_the_evidence_needed_for_a_budget_too():
    def judged(count, lost, error=0.001):
        recall, exact = Recall(), objects(np.random.default_rng(0), count)
        recall.add(exact, exact.take(slice(lost, None)))
        return " ".join(
            Plan("int8", max_drop=0.01, budget=Budget(0.01, 10, 0, error, recall)).failures
        )

    assert judged(20, 0) == judged(30, 1) == ""
    assert "about 90 more images" in judged(2, 0) and "about 5 more images" in judged(20, 1)
    assert "at least 200 more images" in judged(0, 0)
    assert "about 30 more images" in judged(30, 0, error=0.02)


@seeds
@pytest.mark.parametrize("size", [0.02, 1, 300])
def test_other_outputs_are_judged_as_a_whole(size, seed):
    rng = np.random.default_rng(seed)
    exact = size * np.maximum(rng.normal(size=(32, 20, 20)), -0.3)
    rounded = exact + size * rng.normal(0, 0.003, exact.shape)
    coarse = exact + size * rng.normal(0, 0.1, exact.shape)

    def passes(found, precision="fp16"):
        return compare_output("prototypes", exact, found, TOLERANCES[precision]).passed

    assert passes(rounded) and passes(coarse, "int8")
    one_map = np.where(np.arange(32) == seed, 1.08, 1)[:, None, None]
    for wrong in rounded * 1.08, rounded * 0.99, rounded + 0.01 * size, rounded * one_map:
        assert not passes(wrong)
    assert not passes(coarse * 1.08, "int8")


def test_a_few_large_values_show_no_bias():
    softmax = np.append(0.9, np.full(999, 1e-4))
    assert compare_tensor("classes", softmax, softmax * 1.01, 0.1, bias=0.005).passed


@seeds
def test_a_shift_of_one_class_fails_though_most_boxes_are_right(seed, monkeypatch):
    def of_five_classes(rng, count, plain=objects):
        return replace(plain(rng, count), classes=np.arange(count) % 5)

    def shifted(found):
        return replace(found, boxes=found.boxes + np.outer(found.classes == 2, [1.5, 0, 0, 0, 0]))

    monkeypatch.setitem(globals(), "objects", of_five_classes)
    assert failures("int8", seed, scatter=0.5) == ""
    assert "among class 2, most boxes are shifted right" in failures(
        "int8", seed, shifted, scatter=0.5
    )
