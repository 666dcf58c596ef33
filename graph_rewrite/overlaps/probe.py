"""Runs the nodes behind a cut on their own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge._util.types import Tensors
from boxforge.errors import InputError
from boxforge.graph.edit import submodel
from boxforge.graph.op_kinds import MEASURING
from boxforge.graph.query import outputs_of, reads, upstream
from boxforge.graph.trials import shapes_in, with_shape_outputs
from boxforge.graph_rewrite.overlaps.cuts import Cut, CutFinder, operands_of
from boxforge.graph_rewrite.overlaps.layout import BoxTensor, OverlapLayout, PairAxes
from boxforge.graph_rewrite.overlaps.samples import DISTINCT_SIZES, TensorShape
from boxforge.models import open_session, run_session

_LONG = 40
_WIDEST_TABLE = 600


class CutProbe:
    """The nodes between some roots and some sinks."""

    def __init__(
        self, model: onnx.ModelProto, finder: CutFinder, roots: Sequence[str], sinks: Sequence[str]
    ) -> None:
        derived, outside, ends = set(roots), set(), [finder.tensors[name] for name in sinks]
        for node in upstream(finder.graph, ends, stop=roots):
            if (operands := operands_of(node, finder.varying)) and derived.issuperset(operands):
                derived |= outputs_of([node])
            elif node.op in MEASURING and node.inputs[0].name in finder.varying - derived:
                outside.add(node.inputs[0].name)
        self.nodes = upstream(finder.graph, ends, stop={*roots, *outside})
        used = {tensor.name for node in self.nodes for tensor in reads(node)}
        #: Tensors from before the cut, of which only the shape is read.
        self.measured = {name: finder.samples[name] for name in sorted(outside & used)}
        fed = {n: gs.Variable(n, finder.samples[n].dtype) for n in (*roots, *self.measured)}
        #: As yet without outputs.
        self.model = submodel(self.nodes, list(fed.values()), [], model)
        del self.model.graph.value_info[:]  # It runs at other sizes than the model does.
        for proto in self.model.graph.node:
            proto.output[:] = [f"{name}/unused" if name in fed else name for name in proto.output]

    def feeds(self, sources: Sequence[BoxTensor], tables: Tensors) -> Tensors:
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

    def box_feeds(
        self, layout: OverlapLayout, rows: PairAxes, a: np.ndarray, b: np.ndarray
    ) -> Tensors:
        """`a` and `b` are [shared, own, 5]. They are rounded in place to what the graph gets."""
        tables: Tensors = {}
        for side, own, boxes in ((layout.a, rows.a, a), (layout.b, rows.b, b)):
            for role, (source, position) in enumerate(side.columns):
                shape = (*rows.shared, *own, source.width)
                table = tables.setdefault(source.name, np.ones(shape, source.dtype))
                table[..., position] = (boxes[..., role] / side.factors[role]).reshape(shape[:-1])
                boxes[..., role] = table[..., position].reshape(boxes.shape[:2])
                boxes[..., role] *= side.factors[role]
        return self.feeds(layout.sources, tables)


def runner(model: onnx.ModelProto) -> Callable[[Tensors], Tensors]:
    session = open_session(model, optimise=False)
    return lambda feeds: run_session(session, feeds)


def readings(cut: Cut, samples: dict[str, TensorShape]) -> list[tuple[BoxTensor, ...]]:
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
            sources.append(BoxTensor(name, dtype, shape, shape, free, axis))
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
    probe: CutProbe, sources: Sequence[BoxTensor], sinks: Sequence[str]
) -> tuple[list[BoxTensor], dict[str, tuple[int, ...]]]:
    """Gives the axes sizes that are quick to run and tell them apart; returns the sinks' shapes."""
    run = runner(with_shape_outputs(probe.model, sinks))
    rng = np.random.default_rng(0)

    def shapes(tried: Sequence[BoxTensor]) -> dict[str, tuple[int, ...]]:
        return shapes_in(run(probe.feeds(tried, overlapping_tables(tried, rng))))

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


def overlapping_tables(sources: Sequence[BoxTensor], rng: np.random.Generator) -> Tensors:
    """Values so alike that they make overlapping boxes, whichever column has which role."""
    return {
        source.name: rng.uniform(16, 26, (*source.rows, source.width)).astype(source.dtype)
        for source in sources
    }


def _resizable(sources: Sequence[BoxTensor]) -> Iterator[dict[tuple[str, int], object]]:
    """Sets of axes to resize at once. Axes with the same key get the same size."""
    axes = [
        (source, axis, size)
        for source in sources
        for axis, size in enumerate(source.shape)
        if axis != source.column_axis
    ]
    single = [(source, axis) for source, axis, size in axes if size == 1 and source.free[axis]]
    attempts: list[dict[tuple[str, int], object]] = [
        {(source.name, axis): size for source, axis, size in axes if size == 0 or size > _LONG},
        {(source.name, axis): 0 for source, axis in single if axis == 0 and source.rows},
    ]
    for rows in dict.fromkeys(source.rows for source, _ in single):
        own = [(source, axis) for source, axis in single if source.rows == rows]
        attempts.append({(source.name, axis): axis for source, axis in own if axis or not rows})
    return filter(None, attempts)
