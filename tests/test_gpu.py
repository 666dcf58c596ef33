"""What only a GPU can show, beyond the conformance suites."""

import numpy as np
import pytest

from boxforge.ops import ROTATED_IOU_GRADIENT
from tests.support.builds import built_for_gpu, tool
from tests.support.cases import (
    ROTATED,
    ROTATED_BOXES,
    Case,
    assert_same,
    clustered_boxes,
    iou_case,
    nms_case,
)
from tests.support.heads import family_case, flood
from tests.support.runners import run_program
from tests.test_executor import BUSY_RULES, busy_case, solved_busy_case

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["memcheck", "racecheck", "initcheck", "synccheck"])
def sanitized(request, monkeypatch):
    program, sanitizer = built_for_gpu("run_case_gpu"), tool("compute-sanitizer", "CUDA's toolkit")
    monkeypatch.setenv("RUN_CASE_UNPOISONED", "1")
    options = "--tool", request.param, "--error-exitcode", "1", "--log-file", "/dev/stderr"
    return lambda case: run_program(case, sanitizer, *options, program)


@pytest.mark.parametrize("rules", BUSY_RULES)
def test_compute_sanitizer_finds_nothing_in_a_crowd(sanitized, rules):
    case, expected = solved_busy_case(rules)
    assert_same(sanitized(case), expected)


def test_compute_sanitizer_finds_nothing_in_other_layouts(sanitized):
    packed = family_case("yolov5", rotated=True, dtype=np.float16)
    packed.channel_last = True
    decoded = nms_case(0, ROTATED_BOXES | {"box_sharing": "per_class"}, classes=8)
    for case in (packed, decoded, flood("hidden from a sample")):
        assert_same(sanitized(case), case.expected())


@pytest.mark.parametrize("pairing", ["pairwise", "aligned"])
def test_compute_sanitizer_finds_nothing_in_iou_and_its_gradient(sanitized, pairing):
    a, b = (clustered_boxes(np.random.default_rng(seed), (2, 131), side=30) for seed in (0, 1))
    case = iou_case(a[:, :19] if pairing == "pairwise" else a, b, pairing)
    (overlaps,) = sanitized(case)
    np.testing.assert_allclose(overlaps, case.expected()[0], rtol=0, atol=1e-5)
    case = Case({"pairing": pairing}, [*case.inputs, overlaps], ROTATED_IOU_GRADIENT)
    for got, want in zip(sanitized(case), case.expected(), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)


def test_the_bytes_are_the_same_on_every_run():
    case, program = busy_case(ROTATED, dtype=np.float16), built_for_gpu("run_case_gpu")
    first, *others = (run_program(case, program) for _ in range(4))
    assert_same(first, case.expected())
    for other in others:
        assert [one.tobytes() for one in other] == [one.tobytes() for one in first]
