"""Made-up head outputs that put an NMS to the test."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np

from boxforge.detections import Detections
from boxforge.oracle.decode import Logits, anchor_points, boxes_around, decode_angles
from boxforge.rules import HeadCoding

_ABSENT_LOGIT = -40.0

#: For pairs of detections: their overlap, and how close to the threshold is too close to call.
PairJudge = Callable[[Detections, Detections], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Scene:
    """Candidates, a row each. Distances to the four sides are in cells."""

    anchors: np.ndarray
    distances: np.ndarray
    angle_logits: np.ndarray
    classes: np.ndarray
    scores: np.ndarray

    def take(self, selection: np.ndarray | slice) -> Scene:
        return Scene(*(getattr(self, field.name)[selection] for field in fields(self)))

    def joined(self, other: Scene) -> Scene:
        """Both scenes' candidates, best first, with one for each anchor."""
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        both = Scene(*map(np.concatenate, pairs))
        both = both.take(np.unique(both.anchors, return_index=True)[1])
        return both.take(np.argsort(-both.scores))


class SceneMaker:
    """Makes scenes, best candidate first, whose scores are distinct and above `lowest_score`."""

    #: Each candidate has a second class at these odds against its first, which tells best-class
    #: labelling from multi-label.
    RUNNER_UP_ODDS = 1.6

    def __init__(
        self,
        coding: HeadCoding,
        grids: tuple[tuple[int, int], ...],
        class_count: int,
        rng: np.random.Generator,
    ) -> None:
        self.coding, self.grids, self.class_count, self.rng = coding, grids, class_count, rng
        self.points, self.strides = anchor_points(grids, coding)
        self.level_ends = np.cumsum([height * width for height, width in grids])
        self.lowest_score = 0.99
        self._background = rng.standard_normal((len(self.points), 4, coding.bins))

    def detections(self, scene: Scene) -> Detections:
        pixels = scene.distances * self.strides[scene.anchors, None]
        angles = decode_angles(scene.angle_logits, self.coding)
        boxes = boxes_around(self.points[scene.anchors], pixels, angles)
        return Detections(boxes, scene.scores, scene.classes, scene.anchors)

    def maps(self, scene: Scene) -> list[np.ndarray]:
        sides = self._background.copy()
        weights = 1 - np.abs(scene.distances[..., None] - np.arange(self.coding.bins))
        sides[scene.anchors] = np.log(np.maximum(weights, np.exp(_ABSENT_LOGIT)))
        angles = np.zeros(len(self.points))
        angles[scene.anchors] = scene.angle_logits
        classes = np.full((len(self.points), self.class_count), _ABSENT_LOGIT)
        logits = np.log(scene.scores / (1 - scene.scores))
        runners_up = (scene.classes + 1) % self.class_count
        classes[scene.anchors, runners_up] = logits - np.log(self.RUNNER_UP_ODDS)
        classes[scene.anchors, scene.classes] = logits
        return Logits(sides, classes, angles, self.grids).to_maps(self.coding.rotated)

    def scattered(self, count: int, first_class: int = 0) -> Scene:
        """Boxes of about a cell, which hardly overlap. The classes take turns."""
        level_edges = np.concatenate([[0], self.level_ends[:-1], self.level_ends - 1])
        anchors = np.concatenate([level_edges, self.rng.permutation(len(self.points))])
        anchors = anchors[np.sort(np.unique(anchors, return_index=True)[1])][:count]
        count = len(anchors)
        classes = (first_class + np.arange(count)) % self.class_count
        distances = self.rng.uniform(0.35, 0.6, (count, 4))
        scores = np.sort(self._scores(count))[::-1]
        return Scene(anchors, distances, self.rng.normal(0, 1, count), classes, scores)

    def of_one_class(self, count: int) -> Scene:
        scene = self.scattered(count)
        label = self.rng.integers(self.class_count)
        return replace(scene, classes=np.full_like(scene.classes, label))

    def just_under(self, thresholds: list[float], count: int, first_class: int) -> Scene:
        """Scattered boxes that fail only the highest threshold, in case a class is let off."""
        *_, lower, highest = 0, *thresholds
        scene = self.scattered(count if highest > 1e-4 else 0, first_class)
        shares = np.linspace(0.1, 0.5, len(scene.anchors))
        return replace(scene, scores=highest - (highest - lower) * shares)

    def crowded(self, objects: int, copies: int = 7, spread: float = 1.0) -> Scene:
        """Objects of all sizes, each seen from several anchors, more or less well."""
        base = self._objects(objects).take(np.repeat(np.arange(objects), copies))
        count = len(base.anchors)
        vagueness = np.repeat(self.rng.uniform(0.05, 0.7, objects) * spread, copies)
        seen = self._distorted(self._from_a_neighbour(base), self._noise(count), vagueness)
        mistaken = self.rng.random(count) < 0.2
        classes = (seen.classes + mistaken) % self.class_count
        return replace(seen, classes=classes, scores=self._scores(count)).joined(
            base.take(slice(0))
        )

    def near_overlap(self, pairs: int, threshold: float, judge: PairJudge) -> Scene:
        """Pairs of boxes that overlap by only just more or only just less than `threshold`."""
        first = self._objects(pairs)
        second, noise = self._from_a_neighbour(first), self._noise(pairs)
        boxes, side = self.detections(first), self.rng.choice([-1.5, 1.5], pairs)
        low, high = np.zeros(pairs), np.full(pairs, 3.0)
        for _ in range(18):
            middle = (low + high) / 2
            overlap, margin = judge(boxes, self.detections(self._distorted(second, noise, middle)))
            above = overlap > threshold + side * margin
            low, high = np.where(above, middle, low), np.where(above, high, middle)
        scores = self._scores(2 * pairs)
        second = replace(self._distorted(second, noise, low), scores=scores[pairs:])
        return replace(first, scores=scores[:pairs]).joined(second)

    def near_score(self, thresholds: list[float]) -> Scene:
        """Scattered boxes that score just either side of each threshold, and across the range."""
        steps = np.array([1e-5, 1e-4, 1e-3, 1e-2])
        near = np.add.outer(thresholds, np.concatenate([steps, -steps])).ravel()
        spread = self.rng.uniform(0, 1, 12).round(3) + 5e-4
        scores = np.unique(np.concatenate([near, spread, [3e-4, 0.99997]]))[::-1]
        clear = np.abs(np.subtract.outer(scores, thresholds)).min(axis=1) > 5e-6
        scores = scores[clear & (scores > 2e-6) & (scores < 1 - 2e-6)][: len(self.points)]
        return replace(self.scattered(len(scores)), scores=scores)

    def _scores(self, count: int) -> np.ndarray:
        steps = np.linspace(self.lowest_score, 1, count + 2)[1:-1]
        return self.rng.permutation(steps)

    def _objects(self, count: int) -> Scene:
        level = self.rng.integers(len(self.grids), size=count)
        anchors = self.rng.integers(np.append(0, self.level_ends)[level], self.level_ends[level])
        reach = self.coding.bins - 1
        size = np.exp(self.rng.uniform(np.log(0.7), np.log(reach), (count, 1)))
        shape = np.tile(np.exp(self.rng.uniform(-1.2, 0, (count, 2))), 2)
        distances = size * shape * self.rng.uniform(0.8, 1, (count, 4))
        classes = self.rng.integers(self.class_count, size=count)
        return Scene(anchors, distances, self.rng.normal(0, 1.5, count), classes, np.ones(count))

    def _from_a_neighbour(self, scene: Scene) -> Scene:
        """The same boxes from nearby anchors, as far as those can reach them."""
        level = np.searchsorted(self.level_ends, scene.anchors, side="right")
        height, width = np.array(self.grids)[level].T
        first = np.append(0, self.level_ends)[level]
        row, column = np.divmod(scene.anchors - first, width)
        ring = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y]
        dx, dy = self.rng.choice(ring, len(level)).T
        dx, dy = np.clip(column + dx, 0, width - 1) - column, np.clip(row + dy, 0, height - 1) - row
        angles = decode_angles(scene.angle_logits, self.coding)
        cos, sin = (1, 0) if angles is None else (np.cos(angles), np.sin(angles))
        step = np.stack([dx * cos + dy * sin, dy * cos - dx * sin], axis=1)
        distances = scene.distances + np.concatenate([step, -step], axis=1)
        return replace(scene, anchors=scene.anchors + dy * width + dx, distances=distances)

    def _noise(self, count: int) -> np.ndarray:
        return self.rng.standard_normal((count, 5))

    def _distorted(self, scene: Scene, noise: np.ndarray, amount: np.ndarray) -> Scene:
        distances = np.maximum(scene.distances, 0.1) * np.exp(noise[:, :4] * amount[:, None])
        return replace(
            scene,
            distances=np.clip(distances, 0.1, self.coding.bins - 1),
            angle_logits=scene.angle_logits + noise[:, 4] * amount * 0.5,
        )
