"""COCO AP of converted public models, beside the AP that their own decode and NMS reach.

It checks head specs and preprocessing against labels, which comparing two models cannot do.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import boxforge
from boxforge.detections import Detections
from boxforge.graph_rewrite.detector.heads.spec import load_preprocessing
from boxforge.images import find_images, preprocess_and_place
from boxforge.models import declared_shape, fed_inputs, read_model

TOLERANCE = 0.005
_MAX_DET = 100

Run = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class Case:
    model: str
    preset: str
    reference_ap: float
    is_raw: bool = False
    #: Score and IoU, or None for those of the NMS in the file.
    thresholds: tuple[float, float] | None = (0.01, 0.6)


#: The reference figures and their thresholds are those of the test data's README.
CASES = (
    Case("yolov8n_deq", "yolov8", 0.412),
    Case("yolov8n_deq_nms", "yolov8", 0.357, thresholds=None),
    Case("yolov5n_fp32", "yolov5", 0.329),
    Case("yolov5n_fp16", "yolov5", 0.329),
    Case("yolo_fastest_xl_raw2", "yolo-fastest", 0.194, is_raw=True),
    Case("yolox_nano", "yolox", 0.335, is_raw=True),
    Case("nanodet_m_320", "nanodet", 0.240, is_raw=True, thresholds=(0.03, 0.5)),
    Case("picodet_xs_320_nms", "picodet", 0.319, thresholds=None),
    Case("fastestdet", "fastestdet", 0.191, is_raw=True, thresholds=(0.1, 0.45)),
)


def converted(case: Case, source: Path) -> Run:
    options: dict[str, Any] = {"preprocessing": case.preset}
    if case.is_raw:
        options["head"] = case.preset
    if case.thresholds:
        score, iou = case.thresholds
        options.update(score_threshold=score, iou_threshold=iou, max_det=_MAX_DET)
    with tempfile.TemporaryDirectory() as folder:
        boxforge.rewrite(source, Path(folder, "model.onnx"), **options)
        return boxforge.load(Path(folder, "model.onnx")).run


def detect(run: Run, source: Path, preset: str, images: Sequence[Path]) -> list[dict[str, Any]]:
    """Detections in COCO's format."""
    image_input, *scale_inputs = fed_inputs(read_model(source))
    dtype = tensor_dtype_to_np_dtype(image_input.type.tensor_type.elem_type)
    channels, height, width = (int(size or 0) for size in declared_shape(image_input)[1:])
    # With scale factors of one, boxes stay in the input's pixels.
    feeds = {one.name: np.ones((1, 2), np.float32) for one in scale_inputs}
    preprocessing, rows = load_preprocessing(preset), []
    for number, path in enumerate(images):
        pixels, placement = preprocess_and_place(path, channels, height, width, preprocessing)
        found = Detections.from_outputs(
            run({**feeds, image_input.name: pixels[None].astype(dtype)}), 0
        )
        corners = placement.to_image(found.boxes)  # Not clipped, like those of the reference.
        boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        rows += [
            {"image_id": number, "category_id": int(label), "bbox": box, "score": float(score)}
            for box, label, score in zip(boxes.tolist(), found.classes, found.scores, strict=True)
        ]
    return rows


def read_labels(images: Sequence[Path], folder: Path) -> COCO:
    """From YOLO's text files: a class, then centre and size as fractions of the image."""
    boxes: list[dict[str, Any]] = []
    for number, path in enumerate(images):
        with Image.open(path) as image:
            size = (ImageOps.exif_transpose(image) or image).size
        file = folder / f"{path.stem}.txt"
        numbers = file.read_text("utf-8-sig").split() if file.exists() else []
        for label, *fractions in np.array(numbers, float).reshape(-1, 5):
            x, y, width, height = np.multiply(fractions, size * 2).tolist()
            box = {"bbox": [x - width / 2, y - height / 2, width, height], "area": width * height}
            ids = {"id": len(boxes) + 1, "image_id": number, "category_id": int(label)}
            boxes.append({**ids, **box, "iscrowd": 0})
    labels = COCO()
    labels.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(len(images))],
        "categories": [{"id": label} for label in sorted({box["category_id"] for box in boxes})],
        "annotations": boxes,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        labels.createIndex()
    return labels


def average_precision(labels: COCO, detections: list[dict[str, Any]]) -> float:
    if not detections:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(labels, labels.loadRes(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names to run (default: all)")
    names = parser.parse_args().models
    known = [case.model for case in CASES]
    if unknown := sorted(set(names) - set(known)):
        parser.error(f"no model {unknown[0]}: choose from {', '.join(known)}")
    data = Path(os.environ.get("BOXFORGE_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (data / "data/coco").is_dir():
        parser.error(f"the public test data is not in {data}: set BOXFORGE_TEST_DATA")
    images = find_images(data / "data/coco/images/val")
    labels = read_labels(images, data / "data/coco/labels/val")

    print("| Model | Head spec | AP50:95 | Reference | Difference |\n|---|---|---|---|---|")
    failed = []
    for case in (case for case in CASES if case.model in (names or known)):
        source = data / "models" / f"{case.model}.onnx"
        try:
            detections = detect(converted(case, source), source, case.preset, images)
        except boxforge.BoxforgeError as error:
            failed.append(f"{case.model}: {error}")
            continue
        ap = average_precision(labels, detections)
        difference = ap - case.reference_ap
        figures = f"{ap:.4f} | {case.reference_ap:.3f} | {difference:+.4f}"
        print(f"| {case.model} | {case.preset * case.is_raw} | {figures} |", flush=True)
        if abs(difference) > TOLERANCE:
            failed.append(f"{case.model}: the AP is off by more than {TOLERANCE}")
    for reason in failed:
        print(reason, file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
