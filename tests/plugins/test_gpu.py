"""What only a GPU can show, beyond the conformance suites."""

import os
from dataclasses import replace

import numpy as np
import pytest

from boxforge.native.toolchain import find_nvcc
from boxforge.ops import ROTATED_IOU_GRADIENT
from tests.support.builds import built_for_gpu, plugin_on_gpu, tool
from tests.support.cases import (
    ROTATED,
    ROTATED_BOXES,
    Case,
    as_bytes,
    assert_same,
    clustered_boxes,
    iou_case,
    nms_case,
    random_case,
    random_pairs,
)
from tests.support.crowds import CROWDS, crowd, on_the_threshold
from tests.support.heads import family_case, flood
from tests.support.runners import as_first_stored, both_paths, run_on_gpu, run_program

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["memcheck", "racecheck", "initcheck", "synccheck"])
def sanitized(request, monkeypatch):
    program = built_for_gpu("run_case_gpu")
    monkeypatch.setenv("PATH", str(find_nvcc().parent), prepend=os.pathsep)
    sanitizer = tool("compute-sanitizer", "CUDA's toolkit")
    monkeypatch.setenv("RUN_CASE_UNPOISONED", "1")
    options = "--tool", request.param, "--error-exitcode", "1", "--log-file", "/dev/stderr"
    return lambda case: run_program(case, sanitizer, *options, program)


@both_paths
@pytest.mark.parametrize("name", CROWDS)
def test_compute_sanitizer_finds_nothing_in_a_crowd(sanitized, name, path):
    case = crowd(name)
    assert_same(sanitized(path(case)), case.expected())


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


@pytest.mark.parametrize("seed", range(12))
def test_the_bytes_are_the_same_on_every_run_and_either_path(seed):
    case = on_the_threshold(seed)
    first = as_bytes(run_on_gpu(case))
    assert as_bytes(run_on_gpu(as_first_stored(case))) == first
    assert all(as_bytes(run_on_gpu(case)) == first for _ in range(10))


@pytest.mark.parametrize("batch", [2, 9, 33, 67, 300])
def test_the_bytes_are_the_same_in_any_batch(batch):
    case = random_case(11, ROTATED | {"iou_threshold": 0.25}, [(30, 32)], batch=1, passing=1)
    many = run_on_gpu(replace(case, inputs=[one.repeat(batch, 0) for one in case.inputs]))
    assert as_bytes(many) == as_bytes(one.repeat(batch, 0) for one in run_on_gpu(case))


@pytest.mark.parametrize("name", CROWDS)
def test_the_plugin_gives_a_crowds_detections_under_graph_capture(name):
    case = crowd(name)
    assert_same(run_program(case, *plugin_on_gpu()), case.expected())


def test_the_plugin_reads_channel_last_maps_and_measures_iou_under_graph_capture():
    case = replace(family_case("yolov5", rotated=True, dtype=np.float16), channel_last=True)
    assert_same(run_program(case, *plugin_on_gpu()), case.expected())
    case = iou_case(*random_pairs(200), "pairwise")
    np.testing.assert_allclose(
        run_program(case, *plugin_on_gpu()), case.expected(), rtol=0, atol=1e-5
    )
