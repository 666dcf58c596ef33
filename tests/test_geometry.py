"""The overlap measures and scalar helpers that the CPU and CUDA kernels share."""

import ctypes
import json

import numpy as np
import pytest

from boxforge.oracle.overlap import polygon_iou, prob_iou
from tests.support.builds import built
from tests.support.paths import public_data


def call(function, *arguments):
    converted = [one.ctypes if isinstance(one, np.ndarray) else one for one in arguments]
    getattr(ctypes.CDLL(str(built("geometry_probe"))), function)(*converted)


def kernel_overlap(a, b, probiou=False, threshold=0.0):
    a, b = np.ascontiguousarray(a, np.float32), np.ascontiguousarray(b, np.float32)
    result = np.empty(len(a), np.float32)
    call("probe_overlap", a, b, len(a), probiou, ctypes.c_float(threshold), result)
    return result


def random_pairs(count=20_000):
    rng = np.random.default_rng(0)
    centres, sizes = rng.uniform(0, 60, (2, count, 2)), np.exp(rng.uniform(0, 4.5, (2, count, 2)))
    boxes = np.concatenate([centres, sizes, rng.uniform(-7, 7, (2, count, 1))], axis=2)
    boxes[1, ::5] = boxes[0, ::5] * (1 + rng.normal(0, 1e-3, (count // 5, 5)))
    boxes[1, 1::50] = boxes[0, 1::50]
    return boxes.astype(np.float32)


def test_the_oracle_on_known_overlaps():
    square, turned = [0, 0, 2, 2, 0], [0, 0, 2, 2, np.pi / 4]
    assert polygon_iou(square, turned) == pytest.approx(np.sqrt(0.5))
    assert polygon_iou([0, 0, 2, 2], [1, 0, 3, 2]) == pytest.approx(1 / 3)
    assert polygon_iou([0, 0, 4, 1, 0.3], [0, 0, 1, 4, 0.3 + np.pi / 2]) == pytest.approx(1)
    # Equal Gaussians of variance 1/3, one apart: the Bhattacharyya distance is 3/8.
    assert prob_iou(square, [1, 0, 2, 2, 0]) == pytest.approx(1 - np.sqrt(1 - np.exp(-3 / 8)))


@pytest.mark.parametrize(("probiou", "oracle"), [(False, polygon_iou), (True, prob_iou)])
@pytest.mark.parametrize("threshold", [0.0, 0.05, 0.7])
def test_kernels_agree_with_the_oracle_and_rule_out_no_pair_that_counts(probiou, oracle, threshold):
    a, b = random_pairs()
    got, want = kernel_overlap(a, b, probiou, threshold), oracle(a, b)
    ruled_out = got < 0
    assert (want[ruled_out] <= threshold).all()
    assert ruled_out.any() or (probiou and threshold == 0)
    np.testing.assert_allclose(got[~ruled_out], want[~ruled_out], rtol=0, atol=1e-5)
    assert got.max() <= 1


def test_public_hard_pairs():
    vectors = np.load(public_data("vectors/iou_families.npz"))
    reported = json.loads(public_data("vectors/iou_cases.json").read_text())
    families = {
        name[:-4]: [vectors[name[:-3] + part] for part in ("a", "b", "iou")]
        for name in vectors
        if name.endswith("_iou")
    }
    families["reported"] = [[case[key] for case in reported] for key in ("box_a", "box_b", "iou")]
    for name, (a, b, want) in families.items():
        np.testing.assert_allclose(polygon_iou(a, b), want, rtol=0, atol=1e-8, err_msg=name)
        tolerance = 1e-4 if name == "thin1000" else 1e-5
        got = kernel_overlap(a, b).clip(0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=name)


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
