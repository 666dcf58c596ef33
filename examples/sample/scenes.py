"""Generates labelled top-down scenes of cars, trucks, boats and containers."""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from . import painting

IMAGE_SIZE = 256
TRAINING_SEEDS = range(4000)
FIRST_UNSEEN_SEED = 1_000_000
PLACEMENT_ATTEMPTS = 14
MIN_GAP = 1.5


@dataclass(frozen=True)
class ObjectKind:
    name: str
    length_range: tuple[float, float]
    aspect_range: tuple[float, float]
    painter: painting.Painter


KINDS = (
    ObjectKind("car", (22, 38), (1.9, 2.3), painting.paint_car),
    ObjectKind("truck", (44, 76), (3.2, 4.0), painting.paint_truck),
    ObjectKind("boat", (32, 68), (2.5, 3.2), painting.paint_boat),
    ObjectKind("container", (32, 60), (2.4, 3.4), painting.paint_container),
)
CLASS_NAMES = tuple(kind.name for kind in KINDS)


@dataclass(frozen=True)
class Scene:
    """An image and its labels. A positive angle turns the x axis toward the y axis (down)."""

    image: NDArray[np.uint8]  # [256, 256, 3], RGB
    boxes: NDArray[np.float64]  # [N, 5]: cx, cy, w, h in pixels, radians; w is the long side
    classes: NDArray[np.int64]  # [N], indices into CLASS_NAMES


def box_axes(box: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the unit vectors along the box's width and height, as rows."""
    cos, sin = math.cos(box[4]), math.sin(box[4])
    return np.array([[cos, sin], [-sin, cos]])


def box_corners(box: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the [4, 2] corners, clockwise on screen; the first edge runs along the width."""
    signs = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    corners: NDArray[np.float64] = box[:2] + (signs * box[2:4] / 2) @ box_axes(box)
    return corners


def _are_apart(first: NDArray[np.float64], second: NDArray[np.float64]) -> bool:
    # Two rectangles are disjoint exactly when one of their four edge directions separates them.
    axes = np.concatenate([box_axes(first), box_axes(second)])
    reach = np.abs(axes @ axes.T) @ np.concatenate([first[2:4], second[2:4]]) / 2
    return bool((np.abs(axes @ (first[:2] - second[:2])) >= reach + MIN_GAP).any())


def _is_in_frame(box: NDArray[np.float64]) -> bool:
    corners = box_corners(box)
    return bool(corners.min() >= 0 and corners.max() <= IMAGE_SIZE)


def _parked_row(rng: np.random.Generator, kind: ObjectKind) -> Iterator[NDArray[np.float64]]:
    """Yield one box, or several of about the same size side by side."""
    centre = rng.uniform(16, IMAGE_SIZE - 16, 2)
    angle = rng.uniform(-math.pi / 2, math.pi / 2)
    row_length = rng.uniform(*kind.length_range)
    for _ in range(rng.integers(2, 5) if rng.random() < 0.35 else 1):
        length = row_length * rng.uniform(0.95, 1.05)
        box = np.array([*centre, length, length / rng.uniform(*kind.aspect_range), angle])
        yield box
        centre = centre + box_axes(box)[1] * (box[3] + rng.uniform(2, 5))


def make_scene(seed: int) -> Scene:
    """Return the scene for a non-negative seed; the same seed gives the same scene."""
    rng = np.random.default_rng(seed)
    canvas = painting.paint_ground(rng, IMAGE_SIZE)
    boxes: list[NDArray[np.float64]] = []
    classes: list[int] = []
    for _ in range(PLACEMENT_ATTEMPTS):
        class_index = int(rng.integers(len(KINDS)))
        for box in _parked_row(rng, KINDS[class_index]):
            if _is_in_frame(box) and all(_are_apart(box, other) for other in boxes):
                painting.paint_object(canvas, box, KINDS[class_index].painter, rng)
                boxes.append(box)
                classes.append(class_index)

    pixels = np.asarray(canvas.reduce(painting.SUPERSAMPLING))
    grain = rng.normal(0, rng.uniform(1, 5), (IMAGE_SIZE, IMAGE_SIZE, 1))
    return Scene(
        image=(pixels + grain).round().clip(0, 255).astype(np.uint8),
        boxes=np.array(boxes, dtype=np.float64).reshape(-1, 5),
        classes=np.array(classes, dtype=np.int64),
    )


def format_labels(scene: Scene) -> str:
    """Return YOLO-OBB text: per object, its class and four corners scaled to 0..1."""
    lines = []
    for class_index, box in zip(scene.classes, scene.boxes, strict=True):
        corners = " ".join(f"{value:.6f}" for value in box_corners(box).ravel() / IMAGE_SIZE)
        lines.append(f"{class_index} {corners}\n")
    return "".join(lines)


def write_scenes(out_dir: Path, seeds: range) -> None:
    for folder in ("images", "labels"):
        (out_dir / folder).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        scene = make_scene(seed)
        Image.fromarray(scene.image).save(out_dir / "images" / f"{seed:07d}.png")
        (out_dir / "labels" / f"{seed:07d}.txt").write_text(format_labels(scene))


def parse_with_seeds(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, default_count: int
) -> tuple[argparse.Namespace, range]:
    """Add --count and --seed to `parser`; return the arguments and the seeds they select."""
    parser.add_argument("--count", type=int, default=default_count, help="number of scenes")
    parser.add_argument("--seed", type=int, default=FIRST_UNSEEN_SEED, help="first seed")
    args = parser.parse_args(argv)
    if args.count < 1 or args.seed < 0:
        parser.error("--count must be at least 1 and --seed at least 0")
    return args, range(args.seed, args.seed + args.count)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path, help="receives images/ and labels/")
    args, seeds = parse_with_seeds(parser, argv, default_count=16)
    write_scenes(args.out_dir, seeds)
    print(f"wrote {len(seeds)} scenes to {args.out_dir}")


if __name__ == "__main__":
    main()
