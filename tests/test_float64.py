"""rotated_iou and nms on numbers that float32 cannot hold."""

import numpy as np
import pytest

import boxforge
from boxforge.boxes import as_rotated
from boxforge.native import float64_suppression, list_nms
from boxforge.native.float64_suppression import Neighbours
from boxforge.oracle.overlap import polygon_iou, prob_iou
from tests.support.cases import clustered_boxes

MEASURES = {"iou": polygon_iou, "probiou": prob_iou}
SAME = [[0, 0, 10, 10]] * 2
APART = [[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]]
#: Longitudes and latitudes, UTM metres, and pixels: each with the size of a unit there.
SITES = [(-122.3, 47.6, 1e-6), (151.2, -33.9, 1e-7), (5e5, 4e6, 0.01), (0, 0, 1), (0, 0, 1e-20)]


def world(rng, count, rotated=True, side=100):
    """Clusters at sites far from one another."""
    boxes = clustered_boxes(rng, (count,), rotated, side).astype(np.float64)
    sites = np.array(SITES)[rng.permutation(len(SITES))[: rng.integers(1, len(SITES) + 1)]]
    sites = sites[rng.integers(len(sites), size=count)]
    boxes[:, :4] *= sites[:, 2:]
    boxes[:, : 2 if rotated else 4] += np.tile(sites[:, :2], 1 if rotated else 2)
    if rotated:
        boxes[:, 4] += rng.choice([0, 0, 2000 * np.pi], count)
    return boxes


@np.errstate(invalid="ignore")
def exact(a, b, overlap):
    a, b = (np.array(side) for side in np.broadcast_arrays(a[:, None], b[None]))
    places = 2 if a.shape[-1] == 5 else 4
    origin = np.tile(a[..., :2], places // 2)
    a[..., :places] -= origin
    b[..., :places] -= origin
    return MEASURES[overlap](as_rotated(a), as_rotated(b))


def test_a_distant_box_does_not_change_a_pair_of_longitudes():
    pair = np.array([[-122.3, 47.6, 2e-5, 1e-5, 0.3], [-122.299995, 47.600002, 2e-5, 1e-5, 0.5]])
    with_a_stray = np.vstack([pair, [2.35, 48.85, 2e-5, 1e-5, 0]])
    alone, among = (boxforge.rotated_iou(boxes, boxes)[0, 1] for boxes in (pair, with_a_stray))
    assert alone == among == pytest.approx(polygon_iou(*pair), abs=1e-6)
    for step, kept in (-1e-4, [0, 2]), (1e-4, [0, 1, 2]):
        assert boxforge.nms(with_a_stray, [3, 2, 1], float(alone) + step).tolist() == kept


@pytest.mark.parametrize("overlap", MEASURES)
@pytest.mark.parametrize("seed", range(8))
def test_a_pair_has_its_own_overlap_among_any_boxes(seed, overlap):
    rng = np.random.default_rng(seed)
    a, b = np.split(world(rng, 240, side=40), 2)
    got, want = boxforge.rotated_iou(a, b, overlap=overlap), exact(a, b, overlap)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)
    rows, columns = np.nonzero(want > 0.1)
    aligned = boxforge.rotated_iou(a[rows], b[columns], True, overlap=overlap)
    np.testing.assert_allclose(aligned, want[rows, columns], rtol=0, atol=1e-5)
    for row, column in zip(rows[:20], columns[:20], strict=True):
        assert boxforge.rotated_iou(a[row], b[column], overlap=overlap) == got[row, column]
    images = boxforge.rotated_iou(np.stack([b, a]), np.stack([a, b]), overlap=overlap)
    np.testing.assert_array_equal(images[1], got)


@pytest.mark.parametrize("dtype", ["i4", "i8", "u8"])
def test_integer_boxes_far_from_the_origin(dtype):
    far = 2**30 + 1
    boxes = np.array([[far, far, 4, 4, 0], [far + 1, far, 4, 4, 0], [2, 2, 4, 4, 0]], dtype)
    assert boxforge.rotated_iou(boxes, boxes)[0].tolist() == pytest.approx([1, 0.6, 0])
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + 4])
    for given in boxes, corners:
        assert boxforge.nms(given, [3, 2, 1], 0.59).tolist() == [0, 2]
        assert boxforge.nms(given, [3, 2, 1], 0.6).tolist() == [0, 1, 2]


def plain_nms(boxes, scores, threshold, classes, max_det, overlap, suppression):
    hits = (exact(boxes, boxes, overlap) > threshold + 1e-12) & (classes[:, None] == classes)
    kept, suppressors = [], []
    for index in np.argsort(-scores, kind="stable"):
        if not np.isfinite(boxes[index]).all():
            continue
        survives = not hits[suppressors, index].any()
        if survives:
            kept.append(index)
        if suppression == "fast" or (suppression == "greedy" and survives):
            suppressors.append(index)
    return kept[:max_det]


@pytest.mark.parametrize("seed", range(60))
def test_nms_among_any_boxes(seed, monkeypatch):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    monkeypatch.setattr(float64_suppression, "_PAIRS", pick(0, 1 << 14))
    boxes = world(rng, 250, pick(False, True), pick(5, 100, 300))
    boxes[rng.integers(250, size=5), rng.integers(4, size=5)] = np.nan, np.inf, 0, 0, -1e3
    scores = 0.5 + rng.integers(100, size=250) * pick(1e-3, 1e-12)
    options = {
        "classes": rng.integers(pick(1, 3), size=250) << pick(0, 40),
        "max_det": pick(None, None, 12),
        "overlap": pick("iou", "probiou"),
        "suppression": pick("greedy", "greedy", "fast", "none"),
    }
    threshold = pick(0, 0.1, 0.45, 0.7, 1)
    want = plain_nms(boxes, scores, threshold, **options)
    assert boxforge.nms(boxes, scores, threshold, **options).tolist() == want


@pytest.mark.parametrize("seed", range(30))
def test_a_few_doubts_are_settled_among_many_sure_boxes(seed, monkeypatch):
    """A coarser float32 makes the doubts, and their consequences, common."""
    monkeypatch.setattr(list_nms, "ROUNDING", (2e-3, 1e-2)[seed % 2])
    monkeypatch.setattr(list_nms, "_WIDEST_MARGIN", 0.06)
    rng = np.random.default_rng(seed)
    boxes = clustered_boxes(rng, (400,), seed % 3 > 0, side=500).astype(np.float64)
    scores, classes = rng.random(400), np.zeros(400, int)
    options = {"max_det": (None, 90)[seed % 4 == 0], "overlap": "iou", "classes": classes}
    options["suppression"] = "fast" if seed % 5 == 0 else "greedy"
    want = plain_nms(boxes, scores, 0.55, **options)
    assert boxforge.nms(boxes, scores, 0.55, **options).tolist() == want


@pytest.mark.parametrize("links", [6, 60])
def test_one_doubt_turns_a_whole_chain(links):
    """A needle, too thin for float32 here, strikes the first link at a threshold of 0.001."""
    lefts = np.append(np.arange(links) * 6.0, np.arange(500) * 20.0 + 1000)
    boxes = np.column_stack([lefts, lefts * 0, lefts + 10, lefts * 0 + 10])
    boxes = np.vstack([[1, 0, 1.02, 10], boxes])
    kept = boxforge.nms(boxes, -np.arange(len(boxes)), 0.001)
    assert kept.tolist() == [*range(0, links + 1, 2), *range(links + 1, len(boxes))]


@pytest.mark.parametrize("suppression", ["greedy", "fast"])
def test_a_crowd_on_one_spot_does_not_list_all_its_pairs(suppression):
    boxes = np.tile([151.2, -33.9, 1e-5, 1e-5, 0], (50_000, 1))
    boxes[-1, 0] = -122.3
    kept = boxforge.nms(boxes, -np.arange(50_000), 0.5, suppression=suppression)
    assert kept.tolist() == [0, 49_999]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("last", "first"), [(500, 200), (12, 0), (700, 688)])
def test_no_neighbour_is_missed(seed, last, first):
    rng = np.random.default_rng(seed)
    points = np.column_stack([rng.uniform(-500, 500, (700, 2)), np.exp(rng.uniform(-3, 7, 700))])
    sources, targets = np.arange(last), np.arange(first, 700)
    listed = np.zeros((700, 700), int)
    for batch in (near := Neighbours(points, sources, targets)):
        np.add.at(listed, batch, 1)
    gaps = abs(points[:, None, :2] - points[:, :2]).max(axis=2)
    wanted = (gaps <= points[:, None, 2] + points[:, 2])[:last, first:]
    assert (listed[:last, first:][wanted] == 1).all() and listed.sum() == len(near)


@pytest.mark.parametrize("box_type", [np.float32, np.float64])
@pytest.mark.parametrize(
    "scores",
    [
        [0.9, 0.9 + 1e-12],
        [1e-60, 1e-50],
        [1e50, 1e60],
        [-1e60, -1e50],
        np.array([2**24, 2**24 + 1], np.int32),
        np.array([2**62, 2**62 + 1]),
        np.array([2**64 - 2, 2**64 - 1], np.uint64),
    ],
)
def test_scores_that_tie_in_float32_keep_their_order(scores, box_type):
    boxes = np.array(SAME, box_type)
    assert boxforge.nms(boxes, scores, 0.5).tolist() == [1]
    assert boxforge.nms(boxes, scores, 1).tolist() == [1, 0]
    assert boxforge.nms(boxes, scores, 1, score_threshold=scores[0]).tolist() == [1]
    assert boxforge.nms(boxes, scores, 1, score_threshold=scores[1]).tolist() == []


def test_a_score_threshold_is_taken_in_the_precision_of_the_scores():
    def kept(scores, threshold):
        return boxforge.nms(APART, scores, 0.5, score_threshold=threshold).tolist()

    assert kept([0.1, 0.1 + 1e-12, 0.1 - 1e-12], 0.1) == [1]
    assert kept(np.float32([0.1, 0.2, 0.05]), 0.1) == [1]
    assert kept(np.array([2**53 + 1, 2**53, 0]), float(2**53)) == [0]
    assert kept(np.uint8([3, 2, 0]), 3 - 1e-12) == [0]
    assert kept([np.nan, np.inf, 1], 0) == [2]


@pytest.mark.parametrize(
    "boxes", [[[0, 0, 10, 10], [0, 0, 10, 3]], [[5, 5, 10, 10, 1], [5, 5, 10, 3, 1]]]
)
def test_an_iou_threshold_keeps_its_digits(boxes):
    assert boxforge.nms(boxes, [2, 1], 0.3).tolist() == [0, 1]
    assert boxforge.nms(boxes, [2, 1], 0.3 - 1e-10).tolist() == [0]


def test_boxes_that_only_touch_do_not_suppress():
    corners = np.array([[0, 0, 1, 1], [1, 0, 2, 1], [1, 1, 2, 2]]) * 1e-5 + [151.2, -33.9] * 2
    assert boxforge.nms(corners, [3, 2, 1], 0).tolist() == [0, 1, 2]
