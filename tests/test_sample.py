"""The bundled sample: its scene generator, its accuracy measure and its committed model."""

import ast
import itertools
import math

import numpy as np
import onnx
import pytest
from PIL import Image

from boxforge.oracle.overlap import polygon_iou
from examples.sample import scenes
from examples.sample.evaluate import MODEL_PATH, SCORE_COLUMN, average_precision, detect
from examples.sample.scenes import FIRST_UNSEEN_SEED, IMAGE_SIZE, Scene, make_scene

FIRST = (50, 50, 40, 10, 0.5)
SECOND = (150, 150, 40, 10, -1.0)
ELSEWHERE = (220, 30, 40, 10, 0.0)


def labelled(*objects):
    boxes, classes = zip(*objects, strict=True)
    return Scene(np.zeros((1, 1, 3), np.uint8), np.array(boxes, float), np.array(classes))


def found(*detections):
    rows = [(*box[:4], score, class_index, box[4]) for box, score, class_index in detections]
    return np.array(rows, np.float32).reshape(-1, 7)


@pytest.fixture(scope="module")
def unseen_scenes():
    return [make_scene(FIRST_UNSEEN_SEED + offset) for offset in range(40)]


def test_a_seed_always_gives_the_same_scene():
    first, second = make_scene(7), make_scene(7)
    assert first.image.shape == (256, 256, 3)
    assert first.image.dtype == np.uint8
    for field in ("image", "boxes", "classes"):
        np.testing.assert_array_equal(getattr(first, field), getattr(second, field))


def test_seeds_give_different_scenes(unseen_scenes):
    for first, second in itertools.pairwise(unseen_scenes):
        assert not np.array_equal(first.image, second.image)
        assert not np.array_equal(first.boxes, second.boxes)


def test_default_seeds_were_not_trained_on():
    assert max(scenes.TRAINING_SEEDS) < FIRST_UNSEEN_SEED


def test_objects_never_overlap(unseen_scenes):
    for scene in unseen_scenes:
        ious = polygon_iou(scene.boxes[:, None], scene.boxes[None])
        np.testing.assert_allclose(ious, np.eye(len(ious)), atol=1e-6)


def test_written_files_round_trip(tmp_path):
    scenes.main([str(tmp_path), "--count", "3", "--seed", "5"])
    images, labels = (sorted((tmp_path / name).iterdir()) for name in ("images", "labels"))
    for seed, image_path, label_path in zip((5, 6, 7), images, labels, strict=True):
        scene = make_scene(seed)
        assert image_path.stem == label_path.stem
        with Image.open(image_path) as image:
            np.testing.assert_array_equal(image, scene.image)

        table = np.loadtxt(label_path, ndmin=2)
        corners = table[:, 1:].reshape(-1, 4, 2) * IMAGE_SIZE
        along, across = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 1]
        sizes = np.hypot(*along.T), np.hypot(*across.T)
        boxes = np.column_stack([corners.mean(1), *sizes, np.arctan2(along[:, 1], along[:, 0])])
        np.testing.assert_array_equal(table[:, 0], scene.classes)
        np.testing.assert_allclose(boxes, scene.boxes, atol=1e-3)


@pytest.mark.parametrize("option", [("--count", "0"), ("--seed", "-1")])
def test_an_impossible_seed_range_is_refused(tmp_path, option):
    with pytest.raises(SystemExit):
        scenes.main([str(tmp_path), *option])


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        pytest.param([(FIRST, 0.9, 0), (SECOND, 0.8, 0)], 1, id="perfect"),
        pytest.param([], 0, id="nothing found"),
        pytest.param([(FIRST, 0.9, 0)], 1 / 2, id="one missed"),
        pytest.param([(FIRST, 0.9, 1)], 0, id="wrong class"),
        pytest.param([(FIRST, 0.0, 0)], 0, id="padding"),
        pytest.param([((*FIRST[:4], 0.5 + math.pi), 0.9, 0)], 1 / 2, id="half turn"),
        pytest.param([((*FIRST[:4], -0.5), 0.9, 0)], 0, id="mirrored angle"),
        pytest.param([(FIRST, 0.9, 0), (FIRST, 0.8, 0), (SECOND, 0.7, 0)], 5 / 6, id="duplicate"),
        pytest.param(
            [(FIRST, 0.8, 0), (SECOND, 0.7, 0), (ELSEWHERE, 0.9, 0)], 2 / 3, id="best is false"
        ),
    ],
)
def test_average_precision_of_known_cases(detections, expected):
    scene = labelled((FIRST, 0), (SECOND, 0))
    assert average_precision([found(*detections)], [scene]) == pytest.approx(expected)


def test_average_precision_weighs_classes_equally():
    scene = labelled((FIRST, 0), (SECOND, 0), (ELSEWHERE, 1))
    assert average_precision([found((ELSEWHERE, 0.9, 1))], [scene]) == pytest.approx(1 / 2)


def test_average_precision_ranks_across_scenes_but_matches_within_them():
    detections = [found((FIRST, 0.5, 0)), found((FIRST, 0.9, 0))]
    truth = [labelled((FIRST, 0)), labelled((SECOND, 0))]
    assert average_precision(detections, truth) == pytest.approx(1 / 4)


def test_average_precision_needs_labels():
    with pytest.raises(ValueError, match="labelled object"):
        average_precision([], [])


def test_model_is_small_and_names_its_classes():
    assert MODEL_PATH.stat().st_size < 2_000_000
    metadata = {entry.key: entry.value for entry in onnx.load(MODEL_PATH).metadata_props}
    assert ast.literal_eval(metadata["names"]) == dict(enumerate(scenes.CLASS_NAMES))


def test_model_finds_the_objects_in_unseen_scenes(unseen_scenes):
    assert average_precision(detect(MODEL_PATH, unseen_scenes), unseen_scenes) >= 0.9


def test_model_output_is_best_first_and_zero_padded(unseen_scenes):
    for rows in detect(MODEL_PATH, unseen_scenes[:4]):
        scores = rows[:, SCORE_COLUMN]
        assert rows.shape == (100, 7)
        assert (np.diff(scores) <= 0).all()
        assert not rows[scores <= 0.3].any()
