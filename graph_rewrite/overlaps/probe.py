"""Runs the nodes behind a cut on their own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from boxforge.errors import InputError
from boxforge.graph.op_kinds import MEASURING
from boxforge.graph_rewrite.overlaps.cuts import Cut
from boxforge.graph_rewrite.overlaps.layout import Layout, Rows, Source
from boxforge.graph_rewrite.overlaps.samples import (
    DISTINCT_SIZES,
    Arrays,
    Sample,
    with_shape_outputs,
)
from boxforge.graph_rewrite.overlaps.wiring import Wiring
from boxforge.models import open_session, run_session

_LONG = 40
_WIDEST_TABLE = 600


class Probe:
    """The nodes between some roots and some sinks."""

    def __init__(
        self, wiring: Wiring, samples: dict[str, Sample], roots: Sequence[str], sinks: Sequence[str]
    ) -> None:
        derived, outside = set(roots), set()
        for at in wiring.ancestors(sinks, stop=roots):
            node, operands = wiring.nodes[at], wiring.operands[at]
            if operands and derived.issuperset(operands):
                derived.update(node.output)
            elif node.op_type in MEASURING and node.input[0] in wiring.varying - derived:
                outside.add(node.input[0])
        self.positions = wiring.ancestors(sinks, stop={*roots, *outside})
        used = {name for at in self.positions for name in wiring.reads[at]}
        #: Tensors from before the cut, of which only the shape is read.
        self.measured = {name: samples[name] for name in sorted(outside & used)}
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(samples[name].dtype), None
            )
            for name in (*roots, *self.measured)
        ]
        self.model = wiring.extract(self.positions, inputs)

    def feeds(self, sources: Sequence[Source], tables: Arrays) -> Arrays:
        """`tables` are [*rows, width], by name."""
        feeds = {source.name: source.pack(tables[source.name]) for source in sources}
        sizes = {
            source.full_shape[axis]: feeds[source.name].shape[axis]
            for source in sources
            for axis in source.row_axes
        }
        for name, sample in self.measured.items():
            axes = zip(sample.shape, sample.free, strict=True)
            shape = [sizes.get(size, size) if free or size > _LONG else size for size, free in axes]
            feeds[name] = np.zeros(shape, sample.dtype)
        return feeds

    def box_feeds(self, layout: Layout, rows: Rows, a: np.ndarray, b: np.ndarray) -> Arrays:
        """`a` and `b` are [shared, own, 5]. They are rounded in place to what the graph gets."""
        tables: Arrays = {}
        for side, own, boxes in ((layout.a, rows.a, a), (layout.b, rows.b, b)):
            for role, (source, position) in enumerate(side.columns):
                shape = (*rows.shared, *own, source.width)
                table = tables.setdefault(source.name, np.ones(shape, source.dtype))
                table[..., position] = (boxes[..., role] / side.factors[role]).reshape(shape[:-1])
                boxes[..., role] = table[..., position].reshape(boxes.shape[:2])
                boxes[..., role] *= side.factors[role]
        return self.feeds(layout.sources, tables)


def runner(model: onnx.ModelProto) -> Callable[[Arrays], Arrays]:
    session = open_session(model, optimise=False)
    return lambda feeds: run_session(session, feeds)


def readings(cut: Cut, samples: dict[str, Sample]) -> list[tuple[Source, ...]]:
    """The ways to see the roots as columns of at most two lists of boxes."""
    ranks = [len(samples[name].shape) for name in cut.roots]
    styles: tuple[Sequence[int | None], ...] = (
        [rank - 1 if rank > 1 else None for rank in ranks],
        [rank - 1 if rank == max(ranks) > 1 else None for rank in ranks],
        [None] * len(ranks),
        [rank - 2 if rank > 1 else None for rank in ranks],
        [rank - 1 if rank else None for rank in ranks],
        [0 if rank > 2 else None for rank in ranks],
    )
    found = []
    for axes in dict.fromkeys(tuple(style) for style in styles):
        sources = []
        for name, axis in zip(cut.roots, axes, strict=True):
            dtype, shape, free = samples[name]
            sources.append(Source(name, dtype, shape, shape, free, axis))
        widths = [source.width for source in sources]
        tables = sum(width >= 5 for width in widths)
        if (
            len({source.rows for source in sources}) <= 2
            and (1 <= tables <= 2 or sum(widths) in (5, 10))
            and 1 <= min(widths) <= max(widths) <= _WIDEST_TABLE
            and all(source.dtype.kind == "f" for source in sources)
        ):
            found.append(tuple(sources))
    return found


def settle_sizes(
    probe: Probe, sources: Sequence[Source], sinks: Sequence[str]
) -> tuple[list[Source], dict[str, tuple[int, ...]]]:
    """Gives the axes sizes that are quick to run and tell them apart; returns the sinks' shapes."""
    run = runner(with_shape_outputs(probe.model, sinks))
    rng = np.random.default_rng(0)

    def shapes(tried: Sequence[Source]) -> dict[str, tuple[int, ...]]:
        values = run(probe.feeds(tried, overlapping_tables(tried, rng)))
        return {name: tuple(values[f"{name}/shape"].tolist()) for name in sinks}

    settled, found = list(sources), None
    for axes in _resizable(sources):
        taken = {size for source in settled for size in source.shape}
        sizes = (size for size in (3, *DISTINCT_SIZES) * 9 if size not in taken)
        fresh = {key: next(sizes, 3) for key in dict.fromkeys(axes.values())}
        tried = [
            replace(
                source,
                shape=tuple(
                    fresh[axes[source.name, axis]] if (source.name, axis) in axes else size
                    for axis, size in enumerate(source.shape)
                ),
            )
            for source in settled
        ]
        with contextlib.suppress(InputError):
            found, settled = shapes(tried), tried
    return settled, found or shapes(settled)


def overlapping_tables(sources: Sequence[Source], rng: np.random.Generator) -> Arrays:
    """Values so alike that they make overlapping boxes, whichever column has which role."""
    return {
        one.name: rng.uniform(16, 26, (*one.rows, one.width)).astype(one.dtype) for one in sources
    }


def _resizable(sources: Sequence[Source]) -> Iterator[dict[tuple[str, int], object]]:
    """Sets of axes to resize at once. Axes with the same key get the same size."""
    axes = [
        (source, axis, size)
        for source in sources
        for axis, size in enumerate(source.shape)
        if axis != source.column_axis
    ]
    single = [(one, axis) for one, axis, size in axes if size == 1 and one.free[axis]]
    attempts: list[dict[tuple[str, int], object]] = [
        {(one.name, axis): size for one, axis, size in axes if size == 0 or size > _LONG},
        {(one.name, axis): 0 for one, axis in single if axis == 0 and one.rows},
    ]
    for rows in dict.fromkeys(one.rows for one, _ in single):
        own = [(one, axis) for one, axis in single if one.rows == rows]
        attempts.append({(one.name, axis): axis for one, axis in own if axis or not rows})
    return filter(None, attempts)
