"""The oracle's overlap, and the helpers that the CPU and CUDA kernels share."""

import ctypes

import numpy as np
import pytest

from boxforge.oracle.overlap import polygon_iou, prob_iou
from tests.support.builds import built
from tests.support.cases import random_pairs


def call(function, *arguments):
    converted = [one.ctypes if isinstance(one, np.ndarray) else one for one in arguments]
    getattr(ctypes.CDLL(str(built("geometry_probe"))), function)(*converted)


def test_the_oracle_on_known_overlaps():
    square, turned = [0, 0, 2, 2, 0], [0, 0, 2, 2, np.pi / 4]
    assert polygon_iou(square, turned) == pytest.approx(np.sqrt(0.5))
    assert polygon_iou([0, 0, 2, 2], [1, 0, 3, 2]) == pytest.approx(1 / 3)
    assert polygon_iou([0, 0, 4, 1, 0.3], [0, 0, 1, 4, 0.3 + np.pi / 2]) == pytest.approx(1)
    # Equal Gaussians of variance 1/3, one apart: the Bhattacharyya distance is 3/8.
    assert prob_iou(square, [1, 0, 2, 2, 0]) == pytest.approx(1 - np.sqrt(1 - np.exp(-3 / 8)))


@pytest.mark.parametrize(("probiou", "oracle"), [(False, polygon_iou), (True, prob_iou)])
@pytest.mark.parametrize("threshold", [0.0, 0.05, 0.5, 0.9])
@pytest.mark.parametrize("rotated", [False, True])
def test_the_cheap_test_rules_out_no_pair_that_counts(probiou, oracle, threshold, rotated):
    a, b = random_pairs(100_000)
    a[::2, 4] = b[::2, 4] = 0  # Equal level boxes that slide along an axis meet the bound exactly.
    b[::4, 1:4] = a[::4, 1:4]
    if not rotated:
        for one in (a, b):
            one[:, :4] = np.hstack([one[:, :2] - one[:, 2:4] / 2, one[:, :2] + one[:, 2:4] / 2])
    meeting = np.empty(len(a), bool)
    call("probe_cores", a, b, len(a), rotated, probiou, ctypes.c_float(threshold), meeting)
    overlaps = oracle(a[:, : 4 + rotated], b[:, : 4 + rotated])
    assert (overlaps[~meeting] <= threshold).all()
    assert (overlaps > threshold).sum() > 1000
    assert meeting.mean() < 0.95 or (probiou and threshold == 0)


@pytest.mark.parametrize("reach", [7, 1e5])
def test_sine_and_cosine(reach):
    angles = np.random.default_rng(1).uniform(-reach, reach, 100_000).astype(np.float32)
    got = np.empty((len(angles), 2), np.float32)
    call("probe_direction", angles, len(angles), got)
    exact = angles.astype(np.float64)
    np.testing.assert_allclose(got.T, [np.cos(exact), np.sin(exact)], rtol=0, atol=2e-7)


def test_every_half_converts_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    got = np.empty(len(halves), np.float32)
    call("probe_half", halves, len(halves), got)
    np.testing.assert_array_equal(got, halves.astype(np.float32))
