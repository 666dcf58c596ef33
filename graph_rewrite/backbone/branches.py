"""Folds parallel convolution branches, and the BatchNormalization after a Conv, into one Conv."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import helper

from boxforge.graph.io.weights import weight_for
from boxforge.graph_rewrite.backbone import chains, sums
from boxforge.graph_rewrite.backbone.chains import NotFoldableError
from boxforge.graph_rewrite.backbone.edits import (
    Edit,
    Left,
    counted,
    edit_until_settled,
    left_notes,
)
from boxforge.graph_rewrite.backbone.kernels import Kernel, add_up
from boxforge.graph_rewrite.backbone.wiring import Wiring, op_of

_FLOAT32 = np.finfo(np.float32)


def fold_branches(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """A new model, or the same one if nothing folds, and notes for the user."""
    with np.errstate(all="ignore"):  # Weights that are not finite fail their proof.
        model, blocks, blocks_left = edit_until_settled(model, _parallel_blocks)
        model, layers, layers_left = edit_until_settled(model, _scaled_convs)
    notes = []
    if blocks:
        notes.append(f"Folded {counted(blocks, 'block')} of parallel branches into a single Conv.")
    if layers:
        notes.append(
            f"Folded the BatchNormalization, scale or shift after {counted(layers, 'Conv')}."
        )
    notes += left_notes(blocks_left, "block", "of parallel branches")
    notes += left_notes(layers_left, "Conv", "apart from the normalisation that follows")
    return model, notes


def _parallel_blocks(wiring: Wiring, left: Left) -> Iterator[Edit]:
    for root in sums.roots(wiring):
        try:
            if branches := sums.foldable_branches(wiring, root):
                yield _fold_sum(wiring, root, branches)
        except NotFoldableError as error:
            left[root] = str(error)


def _fold_sum(wiring: Wiring, root: str, branches: list[sums.Branch]) -> Edit:
    kernel = add_up([branch.kernel for branch in branches])
    tree = {name for branch in branches for name in branch.addend.path}
    folded = {branch.addend for branch in branches}
    others = []
    for addend in sums.addends(wiring, root, within=tree):
        values = chains.channel_values(wiring, addend.name)
        if values is not None and len(values) in (1, kernel.out_channels):
            kernel = kernel.shifted(addend.sign * values)
        elif addend not in folded:
            others.append(addend)
    made = tree | {node.output[0] for branch in branches for node in branch.chain.nodes}
    old = [wiring.nodes[position] for position in sorted(wiring.position[name] for name in made)]
    return _as_conv(wiring, old, branches[0].chain.source, kernel, others)


def _scaled_convs(wiring: Wiring, left: Left) -> Iterator[Edit]:
    for conv in wiring.nodes:
        if op_of(conv) != "Conv":
            continue
        nodes, kernel = [conv], None
        try:
            while (node := _next_scaling(wiring, nodes)) is not None:
                before = kernel or chains.conv_kernel(wiring, conv)
                kernel = chains.followed_by(wiring, before, node)
                nodes.append(node)
        except NotFoldableError as error:
            if any(op_of(one) == "BatchNormalization" for one in wiring.readers[conv.output[0]]):
                left[conv.output[0]] = str(error)
        if kernel and any(op_of(node) != "Identity" for node in nodes[1:]):
            yield _as_conv(wiring, nodes, conv.input[0], kernel)


def _next_scaling(wiring: Wiring, nodes: list[onnx.NodeProto]) -> onnx.NodeProto | None:
    name = nodes[-1].output[0]
    for reader in wiring.readers[name]:
        link = None if op_of(reader) == "Conv" else chains.link_of(wiring, reader)
        if link is None or link.source != name:
            continue
        if link.obstacle and op_of(reader) != "BatchNormalization":
            continue
        if obstacle := link.obstacle or chains.layer_obstacle(wiring, nodes[0]):
            raise NotFoldableError(obstacle)
        if wiring.feeds_quantiser(reader.output[0]):
            raise NotFoldableError(chains.QUANTISED)
        if not wiring.is_private(name):
            raise NotFoldableError(chains.SHARED)
        return reader
    return None


def _as_conv(
    wiring: Wiring,
    old: list[onnx.NodeProto],
    source: str,
    kernel: Kernel,
    others: Sequence[sums.Addend] = (),
) -> Edit:
    """The edit that puts one Conv, and an Add or Sub for each other addend, in place of `old`."""
    output = old[-1].output[0]
    weights = [
        weight_for(
            wiring.model.graph, values.astype(np.float32), wiring.new_name(f"{output}_{role}")
        )
        for role, values in (("weight", kernel.weight), ("bias", kernel.bias))
    ]
    totals = [*(wiring.new_name(f"{output}_part{n}") for n in range(len(others))), output]
    name = next(node.name for node in old if op_of(node) == "Conv")
    inputs = [source, *(weight.name for weight in weights)]
    new = [helper.make_node("Conv", inputs, totals[:1], name, **kernel.conv_attributes())]
    new += [
        helper.make_node("Add" if other.sign > 0 else "Sub", [total, other.name], [following])
        for other, total, following in zip(others, totals[:-1], totals[1:], strict=True)
    ]

    rng = np.random.default_rng(wiring.position[output])
    side = max(axis.extent + 2 * axis.stride for axis in kernel.axes) | 1
    trials = []
    for size in ((side, side + 3), (side + 1, side)):
        shapes = {other.name: (1, kernel.out_channels, 1, 1) for other in others}
        shapes[source] = (1, kernel.in_channels, *size)
        trials.append(
            {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
        )
    tolerance = _rounding(kernel, len(others))[:, None, None]
    return Edit(old, new, wiring.position[output], [output], trials, tolerance, weights)


def _rounding(kernel: Kernel, addends: int) -> np.ndarray:
    """By channel, how far float32 may part the two sides, for inputs within [-1, 1]."""
    rows = kernel.weight.reshape(kernel.out_channels, -1)
    # Each term is rounded a few times. Then each addition rounds a partial sum of about the
    # weights' norm, and those errors add up as a random walk.
    terms = 8 * (kernel.magnitude + addends)
    additions = 2 * np.sqrt(rows.shape[1]) * np.linalg.norm(rows, axis=1)
    return _FLOAT32.eps * (terms + additions) + _FLOAT32.tiny
