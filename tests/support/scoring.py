"""Scenes to score, and two other scorers: pycocotools, and DOTA's rules in plain Python."""

import contextlib
import io
import itertools

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from boxforge.detections import Detections
from boxforge.evaluation import Scorer, Truth


def scored(scenes, rotated=False, **options):
    scorer = Scorer(rotated, **options)
    for detections, truth in scenes:
        scorer.add(detections, truth)
    return scorer


def crowded_scene(random, classes=3):
    """Boxes on a coarse grid and few scores, so that overlaps, areas and ranks all tie."""
    count = random.choice([0, 1, 5, 12])
    corner, size = (
        random.integers(0, 6, (count, 2)) * 8,
        random.choice([16, 32, 40, 96, 120], (count, 2)),
    )
    boxes = np.hstack([corner, corner + size]).astype(float)
    areas = size.prod(axis=1) * random.choice([1, 1, 0.5], count)
    truth = Truth(boxes, random.integers(classes, size=count), areas, random.random(count) < 0.15)
    picks = random.integers(count, size=random.choice([0, 2, 3]) * count) if count else []
    near = boxes[picks] + random.choice([-4, 0, 0, 0, 2, 4], (len(picks), 4))
    strays = np.sort(random.uniform(0, 200, (random.choice([0, 4]), 2, 2)), axis=1).reshape(-1, 4)
    labels = np.append(truth.classes[picks], random.integers(classes + 1, size=len(strays)))
    scores = random.integers(1, 10, len(labels)) / 10
    return Detections(np.vstack([near, strays]), scores, labels), truth


def pycocotools_precision(scenes, limit=100):
    """[thresholds, recalls, classes, sizes], NaN with nothing to find, and the classes."""
    annotations, results = [], []
    for image, (found, truth) in enumerate(scenes):
        for number, box in enumerate(_corner_and_size(truth.boxes)):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image,
                    "category_id": int(truth.classes[number]),
                    "bbox": box,
                    "area": box[2] * box[3] if truth.areas is None else truth.areas[number],
                    "iscrowd": int(truth.crowd is not None and truth.crowd[number]),
                }
            )
        rows = zip(_corner_and_size(found.boxes), found.classes, found.scores, strict=True)
        results += [
            {"image_id": image, "category_id": int(label), "bbox": box, "score": float(score)}
            for box, label, score in rows
        ]
    classes = sorted({one["category_id"] for one in annotations + results})
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO()
        labels.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(scenes))],
            "categories": [{"id": label} for label in classes],
            "annotations": annotations,
        }
        labels.createIndex()
        evaluation = COCOeval(labels, labels.loadRes(results), "bbox")
        evaluation.params.maxDets = [limit]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0]
    return np.where(precision < 0, np.nan, precision), classes


def _corner_and_size(boxes):
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()


def clipped_area(polygon, window):
    """Of any simple polygon inside a convex one, by cutting along each of its edges."""
    polygon, window = [complex(*point) for point in polygon], [complex(*point) for point in window]
    if _area(window) < 0:
        window.reverse()
    for start, end in _edges(window):
        kept = []
        for here, there in _edges(polygon):
            a, b = (_cross(end - start, point - start) for point in (here, there))
            kept += [here] * (a >= 0)
            if (a >= 0) != (b >= 0):
                kept.append(here + (there - here) * a / (a - b))
        polygon = kept
    return abs(_area(polygon))


def plain_area(polygon):
    return abs(_area([complex(*point) for point in polygon]))


def _edges(points):
    return itertools.pairwise(points + points[:1])


def _cross(a, b):
    return (a.conjugate() * b).imag


def _area(points):
    return sum(_cross(a, b) for a, b in _edges(points)) / 2


def plain_dota_ap(detections, labels):
    """One class: (image, score, convex polygon) rows, and (image, polygon, difficult) rows."""
    objects = sum(not difficult for *_, difficult in labels)
    taken, true, judged, curve = set(), 0, 0, []
    for image, _, polygon in sorted(detections, key=lambda row: -row[1]):
        best, closest = 0.5, None
        for number, (its_image, outline, _) in enumerate(labels):
            if its_image != image or max(outline) < min(polygon) or max(polygon) < min(outline):
                continue
            shared = clipped_area(outline, polygon)
            iou = shared / (plain_area(outline) + plain_area(polygon) - shared)
            if iou > best:
                best, closest = iou, number
        if closest is not None and labels[closest][2]:
            continue
        judged += 1
        true += closest is not None and closest not in taken
        taken.add(closest)
        curve.append((true / objects, true / judged))
    points = np.arange(0, 1.1, 0.1)
    return np.mean([max((p for r, p in curve if r >= point), default=0) for point in points])
