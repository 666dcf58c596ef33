"""Measures a model's rotated average precision on generated scenes, in onnxruntime."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from boxforge.oracle.overlap import polygon_iou

from .scenes import Scene, make_scene, parse_with_seeds

MODEL_PATH = Path(__file__).with_name("shapes_obb.onnx")
BOX_COLUMNS = [0, 1, 2, 3, 6]
SCORE_COLUMN = 4
CLASS_COLUMN = 5

Detections = NDArray[np.float32]  # [N, 7]: cx, cy, w, h, score, class, angle


def detect(model_path: Path, scenes: Sequence[Scene]) -> list[Detections]:
    """Return the model's zero-padded detections for each scene."""
    session = onnxruntime.InferenceSession(str(model_path), providers=["CPUExecutionProvider"])
    images = (scene.image.transpose(2, 0, 1)[None].astype(np.float32) / 255 for scene in scenes)
    return [session.run(["detections"], {"images": image})[0][0] for image in images]


def average_precision(
    detections: Sequence[Detections], scenes: Sequence[Scene], iou_threshold: float = 0.5
) -> float:
    """Return all-point interpolated AP, averaged over the classes that occur in the labels.

    `detections` holds one array per scene. Rows with a score of zero are padding.
    """
    labelled_classes = {int(index) for scene in scenes for index in scene.classes}
    if not labelled_classes:
        raise ValueError("average precision needs at least one labelled object")
    per_class = [
        _class_average_precision(detections, scenes, index, iou_threshold)
        for index in sorted(labelled_classes)
    ]
    return float(np.mean(per_class))


def _class_average_precision(
    detections: Sequence[Detections],
    scenes: Sequence[Scene],
    class_index: int,
    iou_threshold: float,
) -> float:
    scores: list[float] = []
    hits: list[bool] = []
    label_count = 0
    for rows, scene in zip(detections, scenes, strict=True):
        found = rows[(rows[:, CLASS_COLUMN] == class_index) & (rows[:, SCORE_COLUMN] > 0)]
        found = found[np.argsort(-found[:, SCORE_COLUMN], kind="stable")]
        labels = scene.boxes[scene.classes == class_index]
        scores.extend(found[:, SCORE_COLUMN])
        hits.extend(_match(polygon_iou(found[:, None, BOX_COLUMNS], labels[None]), iou_threshold))
        label_count += len(labels)

    ranked_hits = np.array(hits, dtype=bool)[np.argsort(-np.array(scores), kind="stable")]
    precision = ranked_hits.cumsum() / np.arange(1, len(ranked_hits) + 1)
    best_precision_ahead = np.maximum.accumulate(precision[::-1])[::-1]
    return float(best_precision_ahead[ranked_hits].sum() / label_count)


def _match(ious: NDArray[np.float64], iou_threshold: float) -> list[bool]:
    """Let each detection (row, best first) claim the free label (column) it overlaps most."""
    free = np.ones(ious.shape[1], dtype=bool)
    hits = []
    for row in ious:
        eligible = np.flatnonzero(free & (row >= iou_threshold))
        hits.append(eligible.size > 0)
        if eligible.size:
            free[eligible[row[eligible].argmax()]] = False
    return hits


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=MODEL_PATH, help="default: the bundled one")
    args, seeds = parse_with_seeds(parser, argv, default_count=500)
    if not args.model.is_file():
        parser.error(f"no such model: {args.model}")
    scenes = [make_scene(seed) for seed in seeds]
    detections = detect(args.model, scenes)
    print(f"seeds {seeds[0]} to {seeds[-1]}: {sum(len(scene.boxes) for scene in scenes)} objects")
    for percent in (50, 75):
        print(f"AP{percent} {average_precision(detections, scenes, percent / 100):.4f}")


if __name__ == "__main__":
    main()
