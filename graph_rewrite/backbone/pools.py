"""Turns parallel max-pools (SPP: 5, 9, 13) into a cascade of the smallest (SPPF: 5, 5, 5)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import count, pairwise, takewhile

import numpy as np
import onnx
from onnx import helper

from boxforge.graph_rewrite.backbone.edits import (
    Edit,
    Left,
    counted,
    edit_until_settled,
    left_notes,
)
from boxforge.graph_rewrite.backbone.wiring import Wiring, attributes, op_of


def cascade_pools(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """A new model, or the same one if there are no such pools, and notes for the user."""
    model, done, left = edit_until_settled(model, _cascades)
    notes = [f"Turned {counted(done, 'set')} of parallel max-pools into a cascade."] if done else []
    return model, notes + left_notes(left, "set", "of parallel max-pools")


def _cascades(wiring: Wiring, left: Left) -> Iterator[Edit]:
    by_source = defaultdict(list)
    for node in wiring.nodes:
        if op_of(node) == "MaxPool":
            pad = wiring.maker(node.input[0])
            by_source[(pad if pad and op_of(pad) == "Pad" else node).input[0]].append(node)
    for pools in by_source.values():
        if len(set(map(_kernel, pools))) < 2:
            continue
        obstacles = [_obstacle(wiring, pool) for pool in pools]
        usable = {
            _kernel(pool): pool for pool, why in zip(pools, obstacles, strict=True) if not why
        }
        series = max((_series(first, usable) for first in sorted(usable)), key=len, default=[])
        if len(series) > 1:
            yield _cascade(wiring, series)
        else:
            uneven = "the kernels are not k, 2k-1, 3k-2 and so on"
            left[pools[0].output[0]] = next(filter(None, obstacles), uneven)


def _kernel(pool: onnx.NodeProto) -> tuple[int, ...]:
    return tuple(attributes(pool)["kernel_shape"])


def _obstacle(wiring: Wiring, pool: onnx.NodeProto) -> str:
    fields, kernel = attributes(pool), _kernel(pool)
    if any(map(wiring.is_used, pool.output[1:])):
        return "the indices are used"
    if op_of(wiring.maker(pool.input[0])) == "Pad":
        return "a Pad node comes first, and its values take part in the maximum"
    if wiring.is_dequantised(pool.input[0]):
        return "the activations are quantised"
    if any(step != 1 for step in (*fields.get("strides", []), *fields.get("dilations", []))):
        return "a stride or dilation is not 1"
    mode = fields.get("auto_pad", b"")
    pads = fields.get("pads") if mode != b"VALID" else None
    is_same = mode.startswith(b"SAME") or pads == [size // 2 for size in kernel] * 2
    if not (is_same and all(size % 2 for size in kernel)):
        return "a window is not centred on its pixel"
    return ""


def _series(
    first: tuple[int, ...], pools: dict[tuple[int, ...], onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """The pools that equal the first applied once, twice and so on."""
    if max(first) == 1:
        return []
    kernels = (tuple(times * (size - 1) + 1 for size in first) for times in count(1))
    return [pools[kernel] for kernel in takewhile(pools.__contains__, kernels)]


def _cascade(wiring: Wiring, series: list[onnx.NodeProto]) -> Edit:
    source, outputs = series[0].input[0], [pool.output[0] for pool in series]
    kernel = _kernel(series[0])
    pads = [size // 2 for size in kernel] * 2
    new = [
        helper.make_node("MaxPool", [before], [after], pool.name, kernel_shape=kernel, pads=pads)
        for pool, (before, after) in zip(series, pairwise([source, *outputs]), strict=True)
    ]
    rng = np.random.default_rng(0)
    large = [2 * size + axis for axis, size in enumerate(_kernel(series[-1]))]
    small = [2 + axis for axis in range(len(kernel))]
    trials = []
    for size in (large, small, [1] * len(kernel)):
        # The second channel is all negative, where padding with zeros would show.
        values = np.stack([rng.normal(size=size), -rng.uniform(1, 2, size)])
        trials.append({source: values[None].astype(np.float32)})
    position = min(wiring.position[name] for name in outputs)
    return Edit(series, new, position, outputs, trials)
