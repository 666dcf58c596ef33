"""Labels with a text file for each image. Only the files' paths are held."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from boxforge.errors import InputError
from boxforge.evaluation.classes import ClassMap, are_placeholders, has_comparable_names
from boxforge.evaluation.coco_classes import coco_names, is_coco_list
from boxforge.evaluation.dataset import Dataset
from boxforge.evaluation.keypoints import KeypointPoll
from boxforge.evaluation.source import Labels
from boxforge.evaluation.text_files import faults_in
from boxforge.evaluation.text_rows import BOX, DOTA, OBB, POSE, SEGMENT, read_rows
from boxforge.evaluation.truth import Truth


@dataclass
class TextLabels(Labels):
    files: Mapping[Path, Path]
    classes: ClassMap
    keypoint_values: int

    def _truth(self, image: Path, size: tuple[int, int]) -> Truth:
        file = self.files.get(image)
        rows = list(read_rows(file, self.classes, self.keypoint_values)) if file else []
        classes = np.array([row.label for row in rows], np.int64)
        if self.format in (DOTA, OBB):
            polygons = np.array([row.points for row in rows], np.float64).reshape(-1, 4, 2)
            if self.format == OBB:
                return Truth(polygons * size, classes)
            return Truth(polygons, classes, difficult=np.array([r.difficult for r in rows], bool))
        outlines = ((row.points[::2], row.points[1::2]) for row in rows)
        bounds = [(min(xs), min(ys), max(xs), max(ys)) for xs, ys in outlines]
        return Truth(np.reshape(bounds, (-1, 4)) * np.tile(size, 2), classes)


def read_text_labels(
    place: Path,
    images: Sequence[Path],
    files: Mapping[Path, Path],
    dataset: Dataset,
    class_names: Mapping[int, str],
    class_count: int,
) -> TextLabels:
    """`files` has each image's file. All of them are read through, so that faults show now."""
    if are_placeholders(class_names) and is_coco_list(dataset.names.values()):
        class_names = coco_names(class_count)
    classes = ClassMap(class_names, class_count, dataset.names)
    keypoint_values, poll = dataset.keypoint_values, KeypointPoll()
    examples, objects = _survey(files.values(), classes, keypoint_values, poll)
    if not keypoint_values and not dataset.has_polygons and {OBB, SEGMENT} & examples.keys():
        with faults_in(place):
            keypoint_values = poll.keypoint_values()
        if keypoint_values:
            examples, objects = _survey(files.values(), classes, keypoint_values, KeypointPoll())
    if DOTA in examples and len(examples) > 1:
        other = next(file for kind, file in examples.items() if kind != DOTA)
        raise InputError(f"the labels mix formats: {examples[DOTA]} has DOTA's and {other} YOLO's")
    # Among polygons of other lengths, one of four points is a segment too.
    kind = next((kind for kind in (DOTA, SEGMENT, OBB, POSE) if kind in examples), BOX)
    rule = "by name" if kind == DOTA else "by number"
    if kind != DOTA and has_comparable_names(class_names, dataset.names):
        rule = f"by the names in {dataset.file}"
    return TextLabels(
        place,
        kind,
        classes.names,
        rule,
        frozenset(images),
        len(files),
        objects,
        files,
        classes,
        keypoint_values,
    )


def _survey(
    files: Iterable[Path], classes: ClassMap, keypoint_values: int, poll: KeypointPoll
) -> tuple[dict[str, Path], int]:
    """A file with each kind of line, and the number of objects."""
    examples: dict[str, Path] = {}
    objects = 0
    for file in files:
        for row in read_rows(file, classes, keypoint_values):
            examples.setdefault(row.kind, file)
            objects += 1
            if row.kind not in (BOX, DOTA):
                poll.add(row.written)
    return examples, objects
