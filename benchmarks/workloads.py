"""Calls of the NMS ops to time on a GPU: seeded scenes, and real head maps that were saved."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from boxforge.boxes import rotation
from boxforge.detections import Detections
from boxforge.ops import DECODE_NMS, NMS
from boxforge.ops.decode_nms import to_attributes
from boxforge.ops.schema import Op, Values
from boxforge.oracle.decode import Logits, sigmoid
from boxforge.rules import HeadCoding, NmsRules

UPRIGHT = HeadCoding("upright", (8, 16, 32), 16)
ROTATED = replace(UPRIGHT, box_kind="rotated", angle_scale=np.pi, angle_offset=-np.pi / 4)
#: The peer's matrix grows with the square of the cap, so both sides get one that it can bear.
_GREEDY = NmsRules(max_candidates=1500)
_FAST = replace(_GREEDY, suppression="fast")
_TAILS = {
    "upright, fast": (UPRIGHT, 80, _FAST),
    "upright, greedy": (UPRIGHT, 80, _GREEDY),
    "rotated, ProbIoU, fast": (ROTATED, 15, replace(_FAST, overlap="probiou")),
    "rotated, exact, greedy": (ROTATED, 15, _GREEDY),
}
_VALIDATION = NmsRules(score_threshold=0.001, multi_label=True)


@dataclass(frozen=True)
class Workload:
    rules: NmsRules
    #: The inputs of one image, from a seed.
    image: Callable[[int], list[np.ndarray]]
    #: Without one, the inputs are decoded rotated boxes and their scores.
    coding: HeadCoding | None = None
    #: How many different images fill a batch. The oracle takes seconds for a large one.
    images: int = 1
    #: Whether the same tail in torch ops is timed too.
    has_peer: bool = False
    #: What the model that made the maps finds in them.
    original: Detections | None = None

    @property
    def op(self) -> Op:
        return DECODE_NMS if self.coding else NMS

    @property
    def values(self) -> Values:
        if self.coding:
            return to_attributes(self.coding, self.rules)
        return NMS.check_attributes(asdict(self.rules) | {"box_kind": "rotated"})

    @functools.cached_property
    def _solved(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        images = map(self.image, range(self.images))
        inputs = [np.concatenate(tensors) for tensors in zip(*images, strict=True)]
        return inputs, self.op.reference(self.values, inputs)

    def batch(self, size: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The inputs, and the oracle's outputs."""
        rows = np.arange(size) % self.images
        inputs, outputs = self._solved
        return [tensor[rows] for tensor in inputs], [tensor[rows] for tensor in outputs]


def generated_workloads() -> dict[str, Workload]:
    workloads = {}
    for scene, objects in {"Crowded": 160, "Sparse": 10}.items():
        for tail, (coding, classes, rules) in _TAILS.items():
            image = partial(street_maps, coding, classes, objects)
            workloads[f"{scene}, {tail}"] = Workload(rules, image, coding, 2, has_peer=True)
    crowd = partial(street_maps, UPRIGHT, 80, 160)
    agnostic = replace(_GREEDY, class_agnostic=True, iou_threshold=0.1)
    aerial = NmsRules(iou_threshold=0.5, max_det=3000)
    top_k = NmsRules(score_threshold=0, multi_label=True, suppression="none")
    return workloads | {
        "Crowded, class-agnostic at IoU 0.1": Workload(agnostic, crowd, UPRIGHT, 2),
        "Aerial, 8,000 candidates": Workload(aerial, partial(aerial_maps, 1024, 2000), ROTATED),
        "Aerial, 30,000 candidates": Workload(
            replace(aerial, max_det=8000), partial(aerial_maps, 2048, 7500), ROTATED
        ),
        "Chain of 4,000": Workload(aerial, partial(chain, 4000, 1)),
        "Chain of 4,000, 40 rivals each": Workload(aerial, partial(chain, 4000, 40)),
        "Validation at 0.001, multi-label": Workload(_VALIDATION, crowd, UPRIGHT),
        "Top 300 of all scores": Workload(top_k, crowd, UPRIGHT),
        "Noise, as a builder times it": Workload(NmsRules(), noise_maps, UPRIGHT),
    }


def saved_workloads(path: Path) -> dict[str, Workload]:
    """From a file of benchmarks.head_maps."""
    saved = np.load(path)
    coding, rules = json.loads(str(saved["tail"]))
    coding = {name: tuple(n) if isinstance(n, list) else n for name, n in coding.items()}
    maps = [saved[name] for name in saved.files if name.startswith("arr_")]
    original = Detections(saved["boxes"], saved["scores"], saved["classes"])
    own = Workload(NmsRules(**rules), lambda _: maps, HeadCoding(**coding), original=original)
    validation = replace(_VALIDATION, overlap=own.rules.overlap, suppression=own.rules.suppression)
    return {
        f"Real, {path.stem}": own,
        f"Real, {path.stem}, validation": replace(own, rules=validation, original=None),
    }


def street_maps(coding: HeadCoding, classes: int, objects: int, seed: int) -> list[np.ndarray]:
    """A 640 px image, in which 3 x 3 cells of a level see each object."""
    rng = np.random.default_rng(seed)
    logits = _background(rng, coding, classes, 640)
    starts = np.cumsum([0] + [height * width for height, width in logits.grids])
    steps = np.indices((3, 3)).reshape(2, -1).T - 1
    for level in rng.integers(len(logits.grids), size=objects):
        width = logits.grids[level][1]
        anchors = starts[level] + (rng.integers(1, width - 1, 2) + steps) @ [1, width]
        _plant(rng, logits, coding, anchors, steps, halves=(2, 7), error=0.2)
        logits.classes[anchors, rng.integers(classes)] = rng.uniform(-1, 4, len(anchors))
    return _in_fp16(logits, coding)


def aerial_maps(side: int, objects: int, seed: int) -> list[np.ndarray]:
    """Small rotated objects that touch, most of one class. 2 x 2 cells see each."""
    rng = np.random.default_rng(seed)
    logits = _background(rng, ROTATED, 15, side)
    width, steps = logits.grids[0][1], np.indices((2, 2)).reshape(2, -1).T
    for place in rng.choice((width // 2) ** 2, objects, replace=False):
        anchors = (2 * np.array(divmod(place, width // 2)) + steps) @ [1, width]
        _plant(rng, logits, ROTATED, anchors, steps - 0.5, halves=(0.9, 1.8), error=0.04)
        label = rng.choice(3, p=[0.8, 0.15, 0.05])
        logits.classes[anchors, label] = rng.uniform(-1, 4, len(anchors))
    return _in_fp16(logits, ROTATED)


def noise_maps(seed: int) -> list[np.ndarray]:
    """Every anchor passes."""
    rng = np.random.default_rng(seed)
    shapes = [one.shape for one in _in_fp16(_background(rng, UPRIGHT, 80, 640), UPRIGHT)]
    return [rng.uniform(-1, 1, shape).astype(np.float16) for shape in shapes]


def chain(length: int, rivals: int, seed: int) -> list[np.ndarray]:
    """Boxes in a line, each worse than the last, with an IoU over 0.5 with `rivals` before it."""
    along = np.arange(length) * 10 / (rivals + 0.5)
    boxes = np.stack(np.broadcast_arrays(along * np.cos(0.5), along * np.sin(0.5), 30, 12, 0.5), 1)
    order = np.random.default_rng(seed).permutation(length)
    scores = np.linspace(0.9, 0.3, length)[:, None]
    return [tensor[None, order].astype(np.float32) for tensor in (boxes, scores)]


def _background(rng: np.random.Generator, coding: HeadCoding, classes: int, side: int) -> Logits:
    grids = tuple((side // int(stride),) * 2 for stride in coding.strides)
    anchors = sum(height * width for height, width in grids)
    sides = rng.normal(0, 1, (anchors, 4, coding.bins))
    return Logits(sides, rng.normal(-8, 1, (anchors, classes)), rng.normal(0, 1, anchors), grids)


def _plant(
    rng: np.random.Generator,
    logits: Logits,
    coding: HeadCoding,
    anchors: np.ndarray,
    steps: np.ndarray,
    halves: tuple[float, float],
    error: float,
) -> None:
    """One box for the anchors that are `steps` from its centre. All lengths are in cells."""
    logits.angles[anchors] = turn = rng.normal(size=())
    local = steps @ rotation(sigmoid(turn) * coding.angle_scale + coding.angle_offset)
    distances = np.tile(rng.uniform(*halves, 2), 2) + np.hstack([local, -local])
    distances += rng.normal(0, error, distances.shape)
    logits.sides[anchors] = -np.square(np.arange(coding.bins) - distances[..., None])


def _in_fp16(logits: Logits, coding: HeadCoding) -> list[np.ndarray]:
    return [one.astype(np.float16) for one in logits.to_maps(coding.rotated)]
