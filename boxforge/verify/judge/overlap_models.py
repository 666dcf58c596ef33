"""Verifies a model that takes boxes and no image, on inputs that make its boxes overlap."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from boxforge._util.types import Tensors
from boxforge.errors import InputError
from boxforge.graph_rewrite.overlaps.probe import runner
from boxforge.graph_rewrite.overlaps.samples import plain_feeds
from boxforge.models import copy_of, open_session, run_session, with_outputs
from boxforge.ops import DOMAIN, ROTATED_IOU, nodes
from boxforge.ops.builder import Builder, Value
from boxforge.verify.judge.tensors import OutputComparison, gaps_between

#: What float32 polygon clipping may lose of the overlap of our boxes.
OVERLAP_TOLERANCE = 2e-4
#: For nearly equal boxes, ProbIoU holds the square root of its epsilon and its rounding.
_EQUAL_BOXES_FACTOR = 25.0
_SCENES = 12
#: Relative; for what the other nodes lose when a runtime fuses them differently.
_ROUNDING = 1e-5
_AMPLITUDE, _FREQUENCY = "boxforge_noise_amplitude", "boxforge_noise_frequency"

RunModel = Callable[[Tensors], Tensors]
_LOW, _HIGH = np.array([0, 0, 20, 20, -1.6]), np.array([120, 120, 100, 100, 1.6])
_MOST_COLUMNS = 12


def compare_on_random_boxes(
    original: onnx.ModelProto,
    converted: onnx.ModelProto,
    run: RunModel | None = None,
    seed: int = 0,
) -> tuple[OutputComparison, ...]:
    """`run` runs the converted model; the default is onnxruntime."""
    ops = [n for n in converted.graph.node if (n.domain, n.op_type) == (DOMAIN, ROTATED_IOU.name)]
    if not ops:
        raise InputError(f"the converted model holds no {ROTATED_IOU.name} node")
    names = [info.name for info in original.graph.output]
    if missing := set(names).difference(info.name for info in converted.graph.output):
        raise InputError(f"the converted model lacks the output {min(missing)!r}")
    session, rng = open_session(original), np.random.default_rng(seed)
    run = run or functools.partial(run_session, open_session(converted))
    noisy = runner(_with_noise(converted))
    style = _first_that_runs(original, lambda feeds: run_session(session, feeds))

    def plain() -> Tensors:
        return next(itertools.islice(plain_feeds(original, rng), style, None))

    def compare(feeds: Tensors) -> list[OutputComparison]:
        expected, actual = run_session(session, feeds), run(feeds)
        shaken = list(_shaken(noisy, feeds, rng))
        return [_compare(name, expected[name], actual[name], shaken) for name in names]

    controls = find_controls(converted, [name for op in ops for name in op.input], plain())
    scenes = []
    for _ in range(_SCENES):
        feeds = with_boxes(plain(), controls, rng)
        scenes.append(compare(feeds))
        if not all(output.passed for output in scenes[-1]):
            # Clipping can fail where a vertex lands on an edge. A true fault survives a nudge.
            for name in dict.fromkeys(control.name for control in controls):
                feeds[name] *= rng.uniform(0.999, 1.001, feeds[name].shape)
            scenes[-1] = compare(feeds)
    return tuple(
        OutputComparison(
            each[0].name,
            max(output.largest_difference for output in each),
            max(output.tolerance for output in each),
            sum(output.compared for output in each),
            all(output.passed for output in each),
        )
        for each in zip(*scenes, strict=True)
    )


def _first_that_runs(model: onnx.ModelProto, run: RunModel) -> int:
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


def _shaken(noisy: RunModel, feeds: Tensors, rng: np.random.Generator) -> Iterator[list[Tensors]]:
    """For each of several waves, the outputs at none, half and all of its height."""

    def run(amplitude: float, frequency: float) -> Tensors:
        noise = {_AMPLITUDE: amplitude, _FREQUENCY: frequency}
        return noisy(feeds | {name: np.array(value, np.float32) for name, value in noise.items()})

    still = run(0, 0)
    for frequency, sign in itertools.product((0, *rng.uniform(1, 2, 3)), (1, -1)):
        yield [still, *(run(sign * share * OVERLAP_TOLERANCE, frequency) for share in (0.5, 1))]


@np.errstate(invalid="ignore")
def _compare(
    name: str, expected: np.ndarray, actual: np.ndarray, shaken: list[list[Tensors]]
) -> OutputComparison:
    runs = [[outputs[name].astype(np.float64) for outputs in wave] for wave in shaken]
    shapes = {values.shape for wave in runs for values in wave}
    if len(shapes) > 1 and actual.dtype == expected.dtype:
        return OutputComparison(name, 0.0, 0.0, 0, True)
    if (
        shapes != {expected.shape}
        or actual.shape != expected.shape
        or actual.dtype != expected.dtype
    ):
        return OutputComparison(name, np.inf, 0.0, expected.size, False)
    still, half, whole = np.moveaxis(np.array(runs), 1, 0)
    moves = np.nan_to_num(np.abs(whole - still))
    if expected.dtype.kind == "f":
        sizes = np.nan_to_num(np.abs(still[0]), posinf=0)
        typical = np.quantile(sizes, 0.25) if sizes.size else 0
        rounding = max(2 * float(np.finfo(expected.dtype).eps), _ROUNDING) * (sizes + typical)
        # A smooth output follows half the wave half the way; one behind a decision jumps.
        jumps = (np.abs(whole + still - 2 * half) > moves * 0.75 + rounding).any(axis=0)
        allowed = moves.max(axis=0) + rounding
    else:
        jumps, allowed = (moves > 0).any(axis=0), np.zeros(expected.shape)
    difference = gaps_between(actual.astype(np.float64), expected)[~jumps]
    allowed = np.asarray(allowed)[~jumps]
    return OutputComparison(
        name,
        float(difference.max(initial=0)),
        float(allowed.max(initial=0)),
        difference.size,
        bool((difference <= allowed).all()),
    )


class Control(NamedTuple):
    """How the columns of an input move the columns of an op's boxes."""

    name: str
    #: None if the whole input is one column.
    axis: int | None
    #: [input column, box column]; zero where the boxes do not follow linearly.
    slopes: np.ndarray

    @property
    def roles(self) -> set[int]:
        return set(np.flatnonzero(self.slopes.any(axis=0)).tolist())


def find_controls(model: onnx.ModelProto, tables: Sequence[str], feeds: Tensors) -> list[Control]:
    """`tables` are the inputs of the ops. Inputs declared first win, as a place over its speed."""
    run = runner(with_outputs(model, tables))
    floats = [name for name, values in feeds.items() if values.dtype.kind == "f" and values.ndim]
    # Two starting points, clear of any lower limit on sizes, show what is linear.
    bases = [feeds | {name: feeds[name] + shift for name in floats} for shift in (8, 12)]
    starts = [run(base) for base in bases]

    def slopes(name: str, axis: int | None, column: int) -> np.ndarray:
        """[table, box column]."""
        found = np.zeros((2, len(tables), 5))
        for base, start, own in zip(bases, starts, found, strict=True):
            moved = base[name].copy()
            _columns(moved, axis)[..., column] += 1
            values = run(base | {name: moved})
            for at, table in enumerate(tables):
                before, after = start[table], values[table]
                if before.size and before.shape == after.shape and before.shape[-1] == 5:
                    own[at] = np.median((after - before).reshape(-1, 5), axis=0)
        is_linear = np.isclose(found[0], found[1], rtol=0.01).all(axis=1, keepdims=True)
        return np.where(is_linear, found[0], 0)

    controls, covered = [], [set[int]() for _ in tables]
    for name in floats:
        options = {}
        for axis in (None, -1, -2)[: 1 + feeds[name].ndim]:
            columns = range(min(_columns(feeds[name], axis).shape[-1], _MOST_COLUMNS))
            options[axis] = np.stack([slopes(name, axis, column) for column in columns], axis=1)
        for at, roles in enumerate(covered):
            axis = max(
                options, key=lambda option: np.linalg.matrix_rank(options[option][at], tol=1e-3)
            )
            control = Control(name, axis, options[axis][at])
            if control.roles and roles.isdisjoint(control.roles):
                roles |= control.roles
                controls.append(control)
    return controls


def with_boxes(feeds: Tensors, controls: Sequence[Control], rng: np.random.Generator) -> Tensors:
    # Sizes that no input sets stay near 1, so the centres must stay close too.
    scale = 1.0 if {2, 3} <= {role for control in controls for role in control.roles} else 0.01
    result = {name: values.copy() for name, values in feeds.items()}
    for name, axis, slopes in controls:
        table, used = _columns(result[name], axis), np.flatnonzero(slopes.any(axis=1))
        boxes = rng.uniform(_LOW, _HIGH, (*table.shape[:-1], 5)) * [scale, scale, scale, scale, 1]
        table[..., used] = boxes @ np.linalg.pinv(slopes[used])
    return result


def _columns(values: np.ndarray, axis: int | None) -> np.ndarray:
    """A view with the columns last."""
    return values[..., None] if axis is None else np.moveaxis(values, axis, -1)
