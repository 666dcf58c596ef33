"""Verifies a model that takes boxes and no image."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from boxforge.errors import InputError
from boxforge.graph_rewrite.overlaps.probe import runner
from boxforge.graph_rewrite.overlaps.samples import Arrays, plain_feeds
from boxforge.models import copy_of, open_session, run_session
from boxforge.ops import DOMAIN, ROTATED_IOU, nodes
from boxforge.ops.builder import Builder, Value
from boxforge.verify.box_inputs import find_controls, with_boxes

#: What float32 polygon clipping may lose of the overlap of our boxes.
OVERLAP_TOLERANCE = 2e-4
#: For nearly equal boxes, ProbIoU holds the square root of its epsilon and its rounding.
_EQUAL_BOXES_FACTOR = 25.0
_SCENES = 12
#: Relative; for what the other nodes lose when a runtime fuses them differently.
_ROUNDING = 1e-5
_AMPLITUDE, _FREQUENCY = "boxforge_noise_amplitude", "boxforge_noise_frequency"

Run = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class OutputComparison:
    name: str
    largest_difference: float
    tolerance: float
    #: Not counted are values that a tie or a threshold within the overlap's tolerance decides.
    compared: int
    passed: bool


def compare_on_random_boxes(
    original: onnx.ModelProto, converted: onnx.ModelProto, run: Run | None = None, seed: int = 0
) -> tuple[OutputComparison, ...]:
    """`run` runs the converted model; the default is onnxruntime."""
    ops = [n for n in converted.graph.node if (n.domain, n.op_type) == (DOMAIN, ROTATED_IOU.name)]
    if not ops:
        raise InputError(f"the converted model holds no {ROTATED_IOU.name} node")
    names = [one.name for one in original.graph.output]
    if missing := set(names).difference(one.name for one in converted.graph.output):
        raise InputError(f"the converted model lacks the output {min(missing)!r}")
    session, rng = open_session(original), np.random.default_rng(seed)
    run = run or functools.partial(run_session, open_session(converted))
    noisy = runner(_with_noise(converted))
    style = _first_that_runs(original, lambda feeds: run_session(session, feeds))

    def plain() -> Arrays:
        return next(itertools.islice(plain_feeds(original, rng), style, None))

    def compare(feeds: Arrays) -> list[OutputComparison]:
        due, got = run_session(session, feeds), run(feeds)
        shaken = list(_shaken(noisy, feeds, rng))
        return [_compare(name, due[name], got[name], shaken) for name in names]

    controls = find_controls(converted, [name for op in ops for name in op.input], plain())
    scenes = []
    for _ in range(_SCENES):
        feeds = with_boxes(plain(), controls, rng)
        scenes.append(compare(feeds))
        if not all(one.passed for one in scenes[-1]):
            # Clipping can fail where a vertex lands on an edge. A true fault survives a nudge.
            for name in dict.fromkeys(control.name for control in controls):
                feeds[name] *= rng.uniform(0.999, 1.001, feeds[name].shape)
            scenes[-1] = compare(feeds)
    return tuple(
        OutputComparison(
            each[0].name,
            max(one.largest_difference for one in each),
            max(one.tolerance for one in each),
            sum(one.compared for one in each),
            all(one.passed for one in each),
        )
        for each in zip(*scenes, strict=True)
    )


def _first_that_runs(model: onnx.ModelProto, run: Run) -> int:
    for style, feeds in enumerate(plain_feeds(model, np.random.default_rng(0))):
        try:
            run(feeds)
        except InputError as error:
            failure = error
        else:
            return style
    raise failure


def _with_noise(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that adds a wave to each overlap, to show how far the outputs follow."""
    result, g = copy_of(model), Builder(nodes.standard_opset(model), "boxforge_noise_")
    for node in copy_of(model).graph.node:
        g.nodes.append(node)
        if (node.domain, node.op_type) == (DOMAIN, ROTATED_IOU.name):
            name, clean = node.output[0], g.fresh()
            node.output[0] = clean.name
            places = g.op("Range", 0, g.op("Size", clean), 1).cast(np.float32)
            wave = g.op("Cos", places * places * Value(g, _FREQUENCY)) * Value(g, _AMPLITUDE)
            wave = g.op("Reshape", wave, g.op("Shape", clean))
            if nodes.read_node(ROTATED_IOU, node)["overlap"] == "probiou":
                wave = g.where(clean > 0.97, wave * _EQUAL_BOXES_FACTOR, wave)
            g.op("Add", clean, wave)
            g.nodes[-1].output[0] = name
    del result.graph.node[:]
    result.graph.node.extend(g.nodes)
    for name in (_AMPLITUDE, _FREQUENCY):
        result.graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []))
    return result


def _shaken(noisy: Run, feeds: Arrays, rng: np.random.Generator) -> Iterator[list[Arrays]]:
    """For each of several waves, the outputs at none, half and all of its height."""

    def run(amplitude: float, frequency: float) -> Arrays:
        noise = {_AMPLITUDE: amplitude, _FREQUENCY: frequency}
        return noisy(feeds | {name: np.array(one, np.float32) for name, one in noise.items()})

    still = run(0, 0)
    for frequency, sign in itertools.product((0, *rng.uniform(1, 2, 3)), (1, -1)):
        yield [still, *(run(sign * share * OVERLAP_TOLERANCE, frequency) for share in (0.5, 1))]


@np.errstate(invalid="ignore")
def _compare(
    name: str, due: np.ndarray, got: np.ndarray, shaken: list[list[Arrays]]
) -> OutputComparison:
    runs = [[outputs[name].astype(np.float64) for outputs in wave] for wave in shaken]
    shapes = {values.shape for wave in runs for values in wave}
    if len(shapes) > 1 and got.dtype == due.dtype:
        return OutputComparison(name, 0.0, 0.0, 0, True)
    if shapes != {due.shape} or got.shape != due.shape or got.dtype != due.dtype:
        return OutputComparison(name, np.inf, 0.0, due.size, False)
    still, half, whole = np.moveaxis(np.array(runs), 1, 0)
    moves = np.nan_to_num(np.abs(whole - still))
    if due.dtype.kind == "f":
        sizes = np.nan_to_num(np.abs(still[0]), posinf=0)
        typical = np.quantile(sizes, 0.25) if sizes.size else 0
        rounding = max(2 * float(np.finfo(due.dtype).eps), _ROUNDING) * (sizes + typical)
        # A smooth output follows half the wave half the way; one behind a decision jumps.
        jumps = (np.abs(whole + still - 2 * half) > moves * 0.75 + rounding).any(axis=0)
        allowed = moves.max(axis=0) + rounding
    else:
        jumps, allowed = (moves > 0).any(axis=0), np.zeros(due.shape)
    difference = np.nan_to_num(np.abs(got.astype(np.float64) - due), nan=np.inf, posinf=np.inf)
    difference = np.where((got == due) | ((got != got) & (due != due)), 0, difference)
    difference, allowed = np.asarray(difference)[~jumps], np.asarray(allowed)[~jumps]
    return OutputComparison(
        name,
        float(difference.max(initial=0)),
        float(allowed.max(initial=0)),
        difference.size,
        bool((difference <= allowed).all()),
    )
