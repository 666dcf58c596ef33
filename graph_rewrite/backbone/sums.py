"""Finds trees of Add, Sub and Sum, and the branches in each that one Conv can stand for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, takewhile
from typing import NamedTuple

import onnx

from boxforge.graph_rewrite.backbone import chains
from boxforge.graph_rewrite.backbone.chains import Chain, NotFoldableError
from boxforge.graph_rewrite.backbone.kernels import Kernel, work_of_sum
from boxforge.graph_rewrite.backbone.wiring import Wiring, op_of

_SUMS = ("Add", "Sub", "Sum")


class Addend(NamedTuple):
    name: str
    sign: int
    #: The outputs of the tree's nodes, from the root down to the one that reads this.
    path: tuple[str, ...]
    operand: int


class Branch(NamedTuple):
    addend: Addend
    chain: Chain
    #: With the addend's sign.
    kernel: Kernel


def roots(wiring: Wiring) -> Iterator[str]:
    for node in wiring.nodes:
        if op_of(node) in _SUMS and not (
            _is_inner(wiring, name := node.output[0]) and op_of(wiring.readers[name][0]) in _SUMS
        ):
            yield node.output[0]


def addends(wiring: Wiring, root: str, within: set[str] | None = None) -> list[Addend]:
    """The tree's leaves, left to right. `within` limits the tree to those nodes."""
    leaves, pending = [], [Addend(root, 1, (), 0)]
    while pending:
        name, sign, path, _ = addend = pending.pop()
        if name == root or (_is_inner(wiring, name) if within is None else name in within):
            node: onnx.NodeProto = wiring.nodes[wiring.position[name]]
            pending += [
                Addend(operand, -sign if op_of(node) == "Sub" and n else sign, (*path, name), n)
                for n, operand in reversed(list(enumerate(node.input)))
            ]
        else:
            leaves.append(addend)
    return leaves


def foldable_branches(wiring: Wiring, root: str) -> list[Branch]:
    """Two or more branches of one input, or none if the tree looks like no such block."""
    leaves = [one for one in addends(wiring, root) if one.name not in wiring.constants]
    traces = [list(chains.chains_to(wiring, leaf.name)) for leaf in leaves]
    by_source = defaultdict(list)
    for leaf, trace in zip(leaves, traces, strict=True):
        *_, longest = takewhile(lambda chain: not chain.obstacle, trace)
        by_source[longest.source].append((leaf, longest))

    reason = ""
    for source, members in by_source.items():
        if len(members) > 1 and any(chain.convs for _, chain in members):
            try:
                if wiring.is_dequantised(source) or wiring.feeds_quantiser(root):
                    raise NotFoldableError(chains.QUANTISED)
                return _largest_set(wiring, members)
            except NotFoldableError as error:
                reason = str(error)
    if reason := reason or _near_miss(traces):
        raise NotFoldableError(reason)
    return []


def _is_inner(wiring: Wiring, name: str) -> bool:
    is_sum = op_of(wiring.maker(name)) in _SUMS
    return is_sum and wiring.is_private(name) and name not in wiring.constants


def _largest_set(wiring: Wiring, members: list[tuple[Addend, Chain]]) -> list[Branch]:
    channels = chains.input_channels(wiring, [chain for _, chain in members])
    reason = chains.MISALIGNED
    by_grid = defaultdict(list)
    for addend, chain in members:
        try:
            kernel = chains.kernel_of(wiring, chain, channels)
        except NotFoldableError as error:
            reason = str(error)
        else:
            signed = kernel if addend.sign > 0 else kernel.scaled(-1)
            by_grid[kernel.grid].append(Branch(addend, chain, signed))

    for aligned in by_grid.values():
        # All of them, or else those that fit inside one of them.
        choices = [aligned] + [
            [one for one in aligned if _work([widest, one]) == _work([widest])]
            for widest in aligned
        ]
        for choice in sorted(choices, key=len, reverse=True):
            if len(choice) > 1 and (before := sum(one.kernel.work for one in choice)):
                if _work(choice) <= before:
                    return choice
                reason = "one Conv would need more multiplications"
    raise NotFoldableError(reason)


def _work(branches: list[Branch]) -> int:
    return work_of_sum([branch.kernel for branch in branches])


def _near_miss(traces: list[list[Chain]]) -> str:
    """The obstacle between two addends and the tensor that both come from, if there is one."""
    for first, second in combinations(traces, 2):
        by_source = {chain.source: chain for chain in second}
        meetings = ((one, by_source[one.source]) for one in first if one.source in by_source)
        pair = next(meetings, ())
        if any(chain.convs for chain in pair):
            for chain in pair:
                if chain.obstacle:
                    return chain.obstacle
    return ""
