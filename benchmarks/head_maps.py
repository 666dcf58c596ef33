"""Saves the head maps of a model's most crowded image, for the GPU benchmark.

    python -m benchmarks.head_maps MODEL IMAGES OUTPUT.npz

The model must hold its own NMS. Its detections are saved too, and the kernels must give them.
"""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np

from boxforge.graph_rewrite import recognise
from boxforge.images import find_images, preprocess
from boxforge.models import open_session, read_model, run_session, with_outputs


def save_head_maps(model_path: Path, images: Path, output: Path) -> None:
    model = read_model(model_path)
    found = recognise(model)
    if not (found.source_nms and found.head and found.image):
        sys.exit("the model has no decode and NMS of its own to compare with")
    session, image = open_session(with_outputs(model, found.head.maps)), found.image
    most = -1
    for path in find_images(images):
        batch = np.stack([preprocess(path, *image.shape[1:])] * image.shape[0])
        tensors = run_session(session, {**found.feeds, image.name: image.tensor(batch)})
        if len(detections := found.source_nms.view.read(tensors, 0)) > most:
            most, original = len(detections), detections
            maps = [tensors[name][:1] for name in found.head.maps]
    output.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        output,
        *maps,
        tail=json.dumps([asdict(found.head.coding), asdict(found.rules)]),
        boxes=original.boxes,
        scores=original.scores,
        classes=original.classes,
    )
    print(f"{output}: {most} detections")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model_path", "images", "output"):
        parser.add_argument(name, type=Path)
    save_head_maps(**vars(parser.parse_args()))
