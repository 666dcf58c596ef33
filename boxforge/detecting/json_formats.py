"""Formats of one JSON file: our own, and COCO's results. Both are written an image at a time."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, TextIO

import numpy as np

from boxforge import __version__
from boxforge.detecting.coco_ids import CocoIds
from boxforge.detecting.detector import Detector
from boxforge.detecting.results import ImageDetections
from boxforge.rules import shortest_float32

JSON_FORMAT = 1
KIND = "boxforge detections"
_PIXEL_DECIMALS, _ANGLE_DECIMALS = 3, 6


def write_json(file: TextIO, results: Iterable[ImageDetections], detector: Detector) -> None:
    header = {
        "kind": KIND,
        "format": JSON_FORMAT,
        "boxforge": __version__,
        "model": detector.path.name,
        "box_kind": "rotated" if detector.rotated else "upright",
        "clipped": detector.clip,
        "classes": detector.names,
        "rules": asdict(detector.rules),
        "preprocessing_spec": detector.preprocessing.to_dict(),
    }
    file.write(json.dumps(header).removesuffix("}") + ', "images": ')
    _write_list(file, (_image_entry(found, detector.names) for found in results))
    file.write("}\n")


def write_coco(
    file: TextIO, results: Iterable[ImageDetections], ids: CocoIds, clip: bool
) -> list[str]:
    """Returns its warnings."""
    left_out, resized = Counter[int](), list[str]()

    def entries(found: ImageDetections) -> Iterable[dict[str, Any]]:
        if ids.sizes.get(found.name, found.size) != found.size:
            resized.append(found.name)
        bounds = found.bounds.clip(0, found.size * 2) if clip else found.bounds
        boxes = _rounded(np.hstack([bounds[:, :2], bounds[:, 2:] - bounds[:, :2]])).tolist()
        polygons = _rounded(found.polygons.reshape(-1, 8)).tolist()
        for row, label in enumerate(found.classes.tolist()):
            if label not in ids.categories:
                left_out[label] += 1
                continue
            yield {
                "image_id": ids.images[found.name],
                "category_id": ids.categories[label],
                "bbox": boxes[row],
                "score": shortest_float32(found.scores[row]),
            } | ({"segmentation": [polygons[row]]} if found.rotated else {})

    _write_list(file, (entry for found in results for entry in entries(found)))
    file.write("\n")
    warnings = []
    if left_out:
        warnings.append(
            f"{left_out.total()} detections are left out, as these classes have no category: "
            + ", ".join(map(str, sorted(left_out)))
        )
    if resized:
        warnings.append(
            f"the annotations give another size for {len(resized)} of the images, such as "
            f"{resized[0]}: their boxes will not line up"
        )
    return warnings


def _image_entry(found: ImageDetections, names: list[str]) -> dict[str, Any]:
    boxes = np.hstack([_rounded(found.boxes[:, :4]), found.boxes[:, 4:].round(_ANGLE_DECIMALS)])
    detections = [
        {"class": label, "name": names[label], "score": shortest_float32(score), "box": box}
        for label, score, box in zip(
            found.classes.tolist(), found.scores, boxes.tolist(), strict=True
        )
    ]
    if found.rotated:
        for detection, polygon in zip(detections, _rounded(found.polygons).tolist(), strict=True):
            detection["corners"] = polygon
    width, height = found.size
    return {"file": found.name, "width": width, "height": height, "detections": detections}


def _rounded(pixels: np.ndarray) -> np.ndarray:
    return pixels.round(_PIXEL_DECIMALS)


def _write_list(file: TextIO, entries: Iterable[dict[str, Any]]) -> None:
    file.write("[")
    for index, entry in enumerate(entries):
        file.write((",\n" if index else "\n") + json.dumps(entry))
    file.write("\n]")
