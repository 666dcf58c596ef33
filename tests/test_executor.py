"""The CUDA source under shuffled schedules and sanitizers, and proof that those catch faults."""

import functools

import numpy as np
import pytest

from boxforge.ops import ROTATED_IOU_GRADIENT
from tests.support.builds import built, built_for_gpu
from tests.support.cases import (
    ROTATED,
    ROTATED_BOXES,
    UPRIGHT,
    Case,
    assert_same,
    clustered_boxes,
    iou_case,
    nms_case,
    random_case,
)
from tests.support.heads import arbitrary_head, family_case, flood
from tests.support.runners import executor, run_cpu, run_emulated, run_program, start_program


def busy_case(values, **options):
    """Two rounds of selection, several chunks, and more than one block in both kernels."""
    rules = {"max_det": 900, "iou_threshold": 0.25}
    options = {"grids": [(30, 32), (9, 13)], "batch": 2, "passing": 1} | options
    return random_case(11, rules | values, **options)


def test_the_bytes_do_not_depend_on_the_schedule():
    case = busy_case(ROTATED, dtype=np.float16)
    first, *others = (run_emulated(case, seed) for seed in range(5))
    assert_same(first, case.expected())
    for other in others:
        assert [one.tobytes() for one in other] == [one.tobytes() for one in first]


@pytest.mark.parametrize(("batch", "cap"), [(1, 300), (7, 4096), (3, 30_000)])
def test_a_call_is_three_stream_operations(batch, cap):
    executor().executor_take_stream_operations()
    run_emulated(random_case(12, UPRIGHT | {"max_candidates": cap}, batch=batch))
    assert executor().executor_take_stream_operations() == 3
    rules = {"max_candidates": cap, "multi_label": 1, "max_per_class": 3}
    run_emulated(nms_case(12, UPRIGHT | rules, batch=batch).with_threshold_inputs(0.5, 0.5))
    assert executor().executor_take_stream_operations() == 3
    run_emulated(iou_case(*np.ones((2, batch, 40, 5)), "pairwise"))
    assert executor().executor_take_stream_operations() == 1


def test_a_crowd_costs_barriers_by_the_chunk_and_not_by_the_candidate():
    case = busy_case(ROTATED | {"max_det": 3000}, batch=1)
    executor().executor_take_barriers()
    run_emulated(case)
    assert case.expected(suppression="none")[0].item() > 1000
    assert executor().executor_take_barriers() < 110


@pytest.mark.parametrize("runner", ["run_case_address", "run_case_thread"])
@pytest.mark.parametrize("pairing", ["pairwise", "aligned"])
def test_sanitizers_find_nothing_in_iou_and_its_gradient(runner, pairing):
    a, b = (clustered_boxes(np.random.default_rng(seed), (2, 131), side=30) for seed in (0, 1))
    case = iou_case(a[:, :19] if pairing == "pairwise" else a, b, pairing)
    (overlaps,) = run_program(case, built(runner))
    np.testing.assert_allclose(overlaps, case.expected()[0], rtol=0, atol=1e-5)
    case = Case({"pairing": pairing}, [*case.inputs, overlaps], ROTATED_IOU_GRADIENT)
    for got, want in zip(run_program(case, built(runner)), run_cpu(case), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("runner", ["run_case_address", "run_case_thread"])
def test_sanitizers_find_nothing_in_the_nms_op(runner):
    case = nms_case(0, ROTATED_BOXES | {"box_sharing": "per_class"}, classes=8, dtype=np.float16)
    assert_same(run_program(case, built(runner)), case.expected())


BUSY_RULES = {
    "greedy": ROTATED,
    "fast": ROTATED | {"overlap": "probiou", "suppression": "fast"},
    "capped": UPRIGHT | {"max_det": 20, "max_candidates": 70},
    "per class": UPRIGHT | {"multi_label": 1, "max_per_class": 150, "max_candidates": 700},
}


@functools.cache
def solved_busy_case(rules):
    # ThreadSanitizer takes ten seconds for each image.
    case = busy_case(BUSY_RULES[rules], batch=2 if rules == "capped" else 1)
    return case, case.expected()


@pytest.mark.parametrize("runner", ["run_case_address", "run_case_thread", "run_case_cpu"])
@pytest.mark.parametrize("rules", BUSY_RULES)
def test_sanitizers_find_nothing(runner, rules):
    case, expected = solved_busy_case(rules)
    assert_same(run_program(case, built(runner)), expected)


@pytest.mark.parametrize(
    "runner", ["run_case_address", "run_case_cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("classes", [1, 8, 35, 80])
def test_channel_last_maps_are_read_in_place(runner, classes):
    case = random_case(13, ROTATED | {"bins": 5}, classes=classes, dtype=np.float16)
    case.channel_last = True
    program = built_for_gpu("run_case_gpu") if runner == "gpu" else built(runner)
    assert_same(run_program(case, program), case.expected())


@pytest.mark.parametrize(
    ("runner", "family"), [("run_case_address", "yolov4"), ("run_case_thread", "yolov5")]
)
def test_sanitizers_find_nothing_where_roles_share_a_channel_last_map(runner, family):
    case = family_case(family, rotated=True, dtype=np.float16)
    case.channel_last = True
    assert_same(run_program(case, built(runner)), case.expected())


@pytest.mark.parametrize("seed", range(100, 105))
def test_any_coding_is_read_within_its_maps(seed):
    case = arbitrary_head(seed)
    case.inputs = [one.astype(np.float16) for one in case.inputs]
    case.channel_last = True
    assert_same(run_program(case, built("run_case_address")), case.expected())


def test_a_sample_that_misleads_the_selection_overruns_nothing():
    case = flood("hidden from a sample")
    assert_same(run_program(case, built("run_case_address")), case.expected())


def test_a_missing_barrier_gives_a_wrong_result():
    case = random_case(14, ROTATED)
    with pytest.raises(AssertionError, match=r"num_dets|det_boxes"):
        assert_same(run_program(case, built("missing_barrier_plain")), case.expected())


@pytest.mark.parametrize(
    ("runner", "report"),
    [
        ("missing_barrier_thread", "ThreadSanitizer: data race"),
        ("write_past_end", "AddressSanitizer: heap-buffer-overflow"),
        ("divergent_barrier", "deadlock"),
    ],
)
def test_a_planted_fault_is_reported(runner, report):
    done = start_program(random_case(14, ROTATED), built(runner))
    assert done.returncode != 0
    assert report in done.stderr.decode()
