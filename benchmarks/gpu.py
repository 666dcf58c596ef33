"""Our kernels against the same work in torch and torchvision ops, eager and under CUDA graphs.

It needs only nvcc, NumPy and torch, and runs from a checkout that is not installed:
    python -m benchmarks.gpu
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.scenes import head_maps, load_scenes
from benchmarks.timing import OURS, measure, print_header, print_rows, wall_clock
from benchmarks.torch_tail import TorchTail
from boxforge.errors import first_line
from boxforge.native.tensors import TensorOp
from boxforge.ops import DECODE_NMS, ROTATED_IOU, ROTATED_IOU_GRADIENT
from boxforge.ops.decode_nms import to_attributes
from boxforge.oracle.overlap import polygon_iou
from boxforge.rules import HeadCoding, NmsRules

Run = Callable[[], Any]

UPRIGHT = HeadCoding("upright", (8, 16, 32), 16)
ROTATED = replace(UPRIGHT, box_kind="rotated", angle_scale=np.pi, angle_offset=-np.pi / 4)
#: The peer's matrix grows with the square of the cap, so both sides get one that it can bear.
RULES = NmsRules(max_candidates=1500, suppression="fast")
TAILS = {
    "upright, 80 classes, fast": (UPRIGHT, 80, RULES),
    "upright, 80 classes, greedy": (UPRIGHT, 80, replace(RULES, suppression="greedy")),
    "rotated, 15 classes, ProbIoU, fast": (ROTATED, 15, replace(RULES, overlap="probiou")),
    "rotated, 15 classes, exact, greedy": (ROTATED, 15, replace(RULES, suppression="greedy")),
}
OBJECTS = {"sparse": 10, "crowded": 160}
HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None


def event_clock(run: Run) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def captured(run: Run) -> Run:
    """Replays `run` as a CUDA graph, and returns the tensors that the graph writes."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


class Work:
    """The sides of one row. Each is checked, in the form in which it is timed."""

    def __init__(self, title: str, device: torch.device) -> None:
        self._title, self._on_gpu = title, device.type == "cuda"
        self._sides: dict[str, Run] = {}

    def add(self, name: str, run: Run, is_right: Callable[[Any], bool], graph: bool = True) -> None:
        """A peer that fails is named and left out; a failure of ours ends the benchmark."""
        for form in ["graph", "eager"] if graph and self._on_gpu else ["eager"]:
            try:
                timed = captured(run) if form == "graph" else run
                if not is_right(timed()):
                    raise RuntimeError("it gives a wrong result")
            except RuntimeError as error:
                print(f"{self._title}: {name}, {form}: {first_line(error)}", file=sys.stderr)
                if name.startswith(OURS):
                    raise
                return
            self._sides[f"{name}, {form}"] = timed

    def report(self) -> None:
        print_rows(self._title, measure(self._sides, event_clock if self._on_gpu else wall_clock))


def time_tail(name: str, scene: str, batch: int, device: torch.device) -> None:
    coding, classes, rules = TAILS[name]
    images = [head_maps(coding, classes, OBJECTS[scene], seed) for seed in range(min(batch, 2))]
    arrays = [np.concatenate(level) for level in zip(*images, strict=True)]
    values = to_attributes(coding, rules)
    counts, boxes, _, _, anchors, _ = DECODE_NMS.reference(values, arrays)
    sources = np.arange(batch) % len(images)
    expected = [anchors[image, : counts[image, 0]] for image in sources]
    planar = [torch.from_numpy(one[sources]).to(device) for one in arrays]
    packed = [one.contiguous(memory_format=torch.channels_last) for one in planar]

    def ours_is_right(outputs: Sequence[torch.Tensor]) -> bool:
        same_anchors = np.array_equal(outputs[4].cpu(), anchors[sources])
        return same_anchors and np.allclose(outputs[1].cpu(), boxes[sources], rtol=0, atol=1e-3)

    def peer_is_right(kept: Sequence[torch.Tensor]) -> bool:
        """torch leaves the order of ties open, and FP16 scores have a few."""
        pairs = zip(kept, expected, strict=True)
        return all(len(np.setxor1d(got.cpu(), want)) <= len(want) // 20 for got, want in pairs)

    def padded_is_right(outputs: Sequence[torch.Tensor]) -> bool:
        return peer_is_right([got[scores > 0] for scores, got in zip(*outputs[1::2], strict=True)])

    work, op = (
        Work(f"Tail, {name}, {scene}, batch {batch}", device),
        TensorOp(DECODE_NMS, values, device),
    )
    work.add(OURS, partial(op, planar), ours_is_right)
    work.add(f"{OURS}, channel-last", partial(op, packed), ours_is_right)
    peer = TorchTail(coding, rules, planar)
    if rules.suppression == "fast":
        work.add("torch", peer.with_a_matrix, padded_is_right)
    elif not coding.rotated and HAS_TORCHVISION:
        work.add("torchvision", peer.with_torchvision, peer_is_right, graph=False)
    work.report()


def time_iou(scenes: Mapping[str, np.ndarray], name: str, batch: int, device: torch.device) -> None:
    a, b = scenes[f"{name}_a"], scenes[f"{name}_b"]
    expected = polygon_iou(a[:, None], b)
    boxes = [torch.from_numpy(np.tile(one, (batch, 1, 1))).to(device) for one in (a, b)]
    work = Work(f"IoU, {len(a)} x {len(b)}, {name}, batch {batch}", device)
    forward = partial(TensorOp(ROTATED_IOU, {}, device), boxes)
    work.add(OURS, forward, lambda got: np.abs(got[0].cpu().numpy() - expected).max() <= 1e-5)

    upstream = np.ones((1, *expected.shape), np.float32)
    slopes = ROTATED_IOU_GRADIENT.reference(
        {"pairing": "pairwise"}, [a[None, :8], b[None], upstream[:, :8]]
    )[0]
    backward = partial(
        TensorOp(ROTATED_IOU_GRADIENT, {}, device), [*boxes, torch.ones_like(forward()[0])]
    )
    work.add(
        f"{OURS}'s gradient",
        backward,
        lambda got: np.allclose(got[0][:, :8].cpu(), slopes, atol=1e-3),
    )
    if HAS_TORCHVISION and _torchvision_has_rotated_iou():
        counter_clockwise = torch.tensor([1, 1, 1, 1, -180 / np.pi], device=device)
        pairs = list(zip(*(one * counter_clockwise for one in boxes), strict=True))
        work.add(
            "torchvision",
            lambda: [torch.ops.torchvision.box_iou_rotated(*pair) for pair in pairs],
            lambda got: (np.abs(got[-1].cpu().numpy() - expected) > 1e-3).mean() < 0.01,
        )
    work.report()


def _torchvision_has_rotated_iou() -> bool:
    importlib.import_module("torchvision")
    return hasattr(torch.ops.torchvision, "box_iou_rotated")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--device", default="cuda", help="`cpu` rehearses with the CPU library")
    options = parser.parse_args(arguments)
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU: no GPU times"
    print(
        f"{hardware}, torch {torch.__version__}" + ", without torchvision" * (not HAS_TORCHVISION)
    )
    print_header()
    for name, scene, batch in itertools.product(TAILS, OBJECTS, options.batches):
        time_tail(name, scene, batch, device)
    for name, batch in itertools.product(("overlap", "sparse"), options.batches):
        time_iou(load_scenes(None), name, batch, device)


if __name__ == "__main__":
    main()
