"""Smoothing a track's angles, held against brute force and against what must not change."""

import numpy as np
import pytest

import boxforge
from boxforge import smooth_angles
from boxforge.errors import InputError
from boxforge.tracks import align_boxes, smooth_boxes

PI = np.pi


def apart(a, b, period=PI):
    return np.abs(np.angle(np.exp(2j * PI * np.subtract(a, b) / period))) * period / (2 * PI)


def wrapped(angles, period=PI):
    return (angles + period / 2) % period - period / 2


def cases(count=30):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        yield rng, int(rng.choice([3, 5, 7, 11])), float(rng.choice([PI, PI / 2, 2 * PI, 360]))


def test_away_from_the_wrap_it_is_the_plain_median():
    for rng, window, period in cases():
        angles, reach = rng.uniform(-0.2, 0.2, 40) * period, window // 2
        due = np.median(np.lib.stride_tricks.sliding_window_view(angles, window), axis=1)
        np.testing.assert_array_equal(smooth_angles(angles, window, period)[reach:-reach], due)


def test_no_angle_on_the_circle_is_nearer_to_the_window():
    for rng, window, period in cases(8):
        angles, reach = rng.uniform(-3, 3, 20) * period, window // 2
        smooth, circle = smooth_angles(angles, window, period), np.linspace(0, period, 500)
        for frame in range(reach, 20 - reach):
            near = angles[frame - reach : frame + reach + 1]
            least = apart(circle[:, None], near, period).sum(axis=1).min()
            assert apart(smooth[frame], near, period).sum() <= least + 1e-8 * period


def test_where_the_wrap_lies_does_not_matter_and_results_are_the_windows_own_values():
    for rng, window, period in cases():
        angles = np.cumsum(rng.normal(0, 0.03, 40)) * period
        angles[rng.random(40) < 0.15] = np.nan
        shift = rng.uniform(0, period)
        moved = wrapped(angles + shift, period)
        smooth, seen = smooth_angles(moved, window, period), ~np.isnan(angles)
        assert np.array_equal(~np.isnan(smooth), seen)
        due = smooth_angles(angles, window, period) + shift
        assert apart(smooth, due, period)[seen].max() < 1e-9 * period
        for frame in np.flatnonzero(seen):
            assert smooth[frame] in moved[max(frame - window // 2, 0) : frame + window // 2 + 1]


@pytest.mark.parametrize("missed", [0, 0.2, 0.6])
def test_a_steady_rotation_passes_unchanged(missed):
    for rng, window, period in cases():
        count = int(rng.choice([1, 2, 3, 4, 6, 200]))
        angles = rng.uniform(-9, 9) + np.arange(count) * rng.uniform(-0.99, 0.99) * period / window
        angles[rng.random(count) < missed] = np.nan
        for track in (angles, wrapped(angles, period)):
            np.testing.assert_array_equal(smooth_angles(track, window, period), track)


@pytest.mark.parametrize("jump", [0.1, 0.49, 0.5, 0.51, -0.5, 0.9])
@pytest.mark.parametrize("rate", [0, 0.01])
def test_an_outlier_goes_wherever_it_is(jump, rate):
    for frame in range(12):
        rng = np.random.default_rng(frame)
        truth = PI / 2 + (np.arange(12) - frame) * rate * PI  # On the wrap, at the outlier.
        angles = truth + rng.uniform(-0.002, 0.002, 12)
        angles[frame] += jump * PI
        assert apart(smooth_angles(wrapped(angles)), truth).max() <= 2 * rate * PI + 0.0021
        assert np.abs(smooth_angles(angles) - truth).max() <= 2 * rate * PI + 0.0021


def test_small_cases():
    nan = np.nan
    assert smooth_angles([]).shape == (0,)
    np.testing.assert_array_equal(smooth_angles([nan, nan]), [nan, nan])
    np.testing.assert_array_equal(smooth_angles([0, 0, 1, nan, None, 0]), [0, 0, 0, nan, nan, 0])
    np.testing.assert_array_equal(smooth_angles([0, 0, 0, 1, 1, 1]), [0, 0, 0, 1, 1, 1])
    np.testing.assert_array_equal(smooth_angles([0, 1, 0], 1), [0, 1, 0])
    np.testing.assert_array_equal(smooth_angles([0, 0, 1, 0, 0], 10**12), [0] * 5)
    assert smooth_angles([358, 359, 180, 1, 2], 5, 360)[2] in (358, 359, 1, 2)
    angles = np.random.default_rng(0).random(30, np.float32)
    before = angles.copy()
    np.testing.assert_array_equal(smooth_angles(angles, 4), smooth_angles(angles, 5), strict=True)
    assert smooth_angles(angles).dtype == np.float32 and np.array_equal(angles, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 1]],), r"shape \[N\]"),
        ((1.0,), r"shape \[N\]"),
        ((["1"],), "real numbers"),
        (([0, np.inf],), "infinite at frame 1"),
        (([0], 0), "window"),
        (([0], 2.5), "window"),
        (([0], 3, 0), "period"),
        (([0], 3, np.nan), "period"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        smooth_angles(*arguments)


def in_any_form(boxes, rng):
    turns, result = rng.integers(-4, 5, len(boxes)), boxes.copy()
    result[:, 4] += turns * PI / 2
    result[turns % 2 == 1, 2:4] = boxes[turns % 2 == 1][:, [3, 2]]
    return result


def overlaps(a, b):
    return boxforge.rotated_iou(a, b, aligned=True)


@pytest.mark.parametrize("aspect", [1, 1.05, 1.3, 4])
def test_aligned_boxes_are_the_same_rectangles_with_no_jump(aspect):
    for rng, _, _ in cases(5):
        truth = np.tile([50, 60, 20 * aspect, 20, 0.0], (60, 1))
        truth[:, 2:4] *= rng.uniform(0.95, 1.05, (60, 2))
        truth[:, 4] = np.arange(60) * rng.uniform(-0.3, 0.3)
        given = in_any_form(truth, rng)
        given[0], given[20], given[40] = truth[0], np.nan, 0
        truth[20], truth[40] = np.nan, 0
        np.testing.assert_allclose(align_boxes(given), truth, atol=1e-9)
        np.testing.assert_allclose(smooth_boxes(given), truth, atol=1e-9)


@pytest.mark.parametrize("aspect", [1, 1.6, 4])
@pytest.mark.parametrize("jump", [0.5, PI / 4, 1.1, PI / 2])
def test_a_box_that_is_turned_for_one_frame_is_turned_back(aspect, jump):
    truth = np.tile([50, 60, 20 * aspect, 20, 1.5], (9, 1))
    for frame in range(9):
        given = truth.copy()
        given[frame, 4] += jump
        smooth = smooth_boxes(in_any_form(given, np.random.default_rng(frame)))
        assert overlaps(smooth, truth).min() > 0.9999
        assert np.ptp(smooth, axis=0).max() < 1e-9


def test_a_long_box_keeps_its_long_side_across_a_gap():
    boxes = [[0, 0, 40, 10, 0], [np.nan] * 5, [0, 0, 10, 40, 1.2 - PI / 2]]
    np.testing.assert_allclose(align_boxes(boxes)[2], [0, 0, 40, 10, 1.2])
    assert smooth_boxes([]).shape == (0, 5)
