"""What every kind of side gives for an image, and says about itself."""

from __future__ import annotations

import contextlib
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnxruntime

from boxforge.detections import Decoded, Detections
from boxforge.rules import NmsRules
from boxforge.verify.before_nms import Anchors
from boxforge.verify.runners import Side

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Observation:
    """One side's result for one image. Boxes are in the input's pixels."""

    detections: Detections
    #: The anchors that could have become detections, to tell a tie from a fault.
    decoded: Decoded | None = None
    anchors: Anchors | None = None
    #: The outputs that hold no detections.
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: The invariant that its outputs break.
    broken: str | None = None
    #: The candidates that it says its cap left out, and those that it had, where it tells.
    overflow: int | None = None
    candidates: int | None = None
    has_nan: bool = False
    export_faults: int = 0


@dataclass(frozen=True)
class Facts:
    file: str
    #: What ran, and on what.
    description: str
    runs_on: str
    precision: str
    rules: NmsRules
    #: A model with at least its inputs and metadata.
    interface: onnx.ModelProto
    rotated: bool | None = None
    class_count: int | None = None
    #: "maps" or "table": the order and units of its anchors. None if it does not show them.
    anchor_space: str | None = None


@dataclass(frozen=True)
class Group:
    """Images that a side with a free batch takes at once."""

    #: What tells each image from the others in saved results.
    identities: Callable[[], Sequence[str]]
    items: Sequence[Any]
    feeds: Callable[[Sequence[Any]], Feeds]

    def batches(self, size: int | None) -> Iterator[tuple[Feeds, int, int]]:
        """Feeds of `size` images or of all, with that size and how many are not only filling."""
        size = size or len(self.items)
        for first in range(0, len(self.items), size):
            items = list(self.items[first : first + size])
            yield self.feeds(items + items[-1:] * (size - len(items))), size, len(items)


class Source(ABC):
    """It may have several sides, which share their work."""

    facts: Facts
    names: Sequence[str]
    #: The number of images that it takes at once. None is any.
    batch: int | None = 1
    #: Whether it can be run on other images than the run's own, and at other sizes.
    is_live, is_resizable = True, False
    #: The least and the greatest height and width that it takes, if it has limits.
    size_limits: Sequence[tuple[int, ...]] = ()
    #: Whether a failure to run is a verdict, and not an error.
    may_fail = False
    sides: Sequence[Side] = ()

    def open(self, active: contextlib.ExitStack) -> None:
        for side in self.sides:
            active.enter_context(side.runner)

    @abstractmethod
    def observe(self, group: Group, as_reference: bool = False) -> list[list[Observation]]:
        """For each of its sides, for each image. A reference also gives `decoded`."""

    @property
    def seconds(self) -> float:
        return sum(sum(side.times) for side in self.sides)


def observed_as_exported(found: Detections, tensors: Mapping[str, np.ndarray]) -> Observation:
    """An export's own outputs promise no order or padding, only finite values."""
    if np.isfinite(found.boxes).all() and np.isfinite(found.scores).all():
        return Observation(found, tensors=tensors)
    return Observation(found.take(slice(0)), tensors=tensors, broken="a box or score is not finite")


def this_cpu() -> str:
    return f"onnxruntime {onnxruntime.__version__}, {platform.machine()} CPU"


def lowest_candidate(rules: NmsRules) -> float:
    """No honest rounding lifts a score from here to the threshold."""
    threshold = rules.score_threshold
    return threshold / 4 if threshold > 0 else threshold - 0.25


def tensors_of(
    outputs: Mapping[str, np.ndarray], names: Sequence[str], image: int, batch: int
) -> dict[str, np.ndarray]:
    arrays = {name: outputs[name] for name in names if name in outputs}
    return {n: one[image] if one.shape[:1] == (batch,) else one for n, one in arrays.items()}
