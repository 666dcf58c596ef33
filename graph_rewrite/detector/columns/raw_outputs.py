"""Reads the outputs of a model that has no NMS, and finds where a model's extras come from."""

from __future__ import annotations

from dataclasses import dataclass, replace

from boxforge._util.types import Arrays
from boxforge.graph_rewrite.detector import table as forms
from boxforge.graph_rewrite.detector.columns.boxes import ColumnReader
from boxforge.graph_rewrite.detector.columns.raw import read_columns
from boxforge.graph_rewrite.detector.cut import earlier_copy, table_of_outputs
from boxforge.graph_rewrite.detector.heads.fusing import decode_probe
from boxforge.graph_rewrite.detector.heads.spec import ColumnSpec, SpecDecoded, template
from boxforge.graph_rewrite.detector.samples import Samples
from boxforge.graph_rewrite.detector.table import AnchorTable, Columns, DecodedView, pixels_per_unit
from boxforge.graph_rewrite.detector.tail import Span, Tail
from boxforge.graph_rewrite.unrecognised import UndecodedError, UnrecognisedError


@dataclass(frozen=True)
class Carried:
    """Columns that ride along with each detection."""

    table: AnchorTable
    columns: tuple[int, ...]


def read_raw_outputs(
    tail: Tail, samples: Samples, traced: Arrays, described: SpecDecoded | ColumnSpec | None
) -> tuple[DecodedView, list[str], list[str]]:
    """The view, the outputs that it leaves out, and what had to be assumed."""
    assumptions: list[str] = []
    if isinstance(described, SpecDecoded):
        view = _as_described(described, traced)
        return view, [name for name in tail.other_outputs if name not in view.table.names], []
    table, used = table_of_outputs(tail, traced)
    rows, extent = table.read(traced)[0], max(samples.size(traced))
    if described:
        columns = described.applied(table.width)
        columns = replace(
            columns, pixels_per_unit=pixels_per_unit(rows[:, columns.box[:4]], extent)
        )
    else:
        try:
            reader = ColumnReader(decode_probe(tail, traced, table), extent)
            columns, assumptions = read_columns(reader, rows)
        except UndecodedError:
            raise
        except UnrecognisedError as miss:
            raise UnrecognisedError(miss.nearest_miss + _advice(tail, table)) from None
    weighs = any(node.op == "Mul" for node in Span(tail, table.names, used).nodes)
    if weighs and columns.objectness is None:
        raise UnrecognisedError("it multiplies each anchor's best score by something unknown")
    view = DecodedView(table, columns)
    return view, [name for name in tail.other_outputs if name not in used], assumptions


def carried_extras(
    tail: Tail, traced: Arrays, view: DecodedView, trace_back: bool
) -> Carried | None:
    """Taken from ahead of the Concat that joins them to the boxes, they let the decode go."""
    table, extras = view.table, view.columns.extras
    if not extras:
        return None
    if trace_back:
        probe, earlier = decode_probe(tail, traced, table), earlier_copy(tail, traced, table)
        values = probe.span.run(table.names + earlier.names, {**traced, **probe.random_maps()})
        places = {column.tobytes(): index for index, column in enumerate(earlier.read(values)[0].T)}
        found = [places.get(column.tobytes()) for column in table.read(values)[0].T[list(extras)]]
        if None not in found:
            return Carried(earlier, tuple(index or 0 for index in found))
    return Carried(table, extras)


def _advice(tail: Tail, table: AnchorTable) -> str:
    if any(node.op.startswith(("QLinear", "Quantize")) for node in tail.leading_to(table.names)):
        return ". Its decode is quantised, which ruins scores: quantise only the Conv nodes"
    return f". To name the {table.width} columns of its outputs, give --head a spec with `columns`"


def _as_described(described: SpecDecoded, traced: Arrays) -> DecodedView:
    batch, anchors, _ = traced[described.boxes].shape
    names = [described.boxes, described.scores, *filter(None, [described.extras])]
    table = AnchorTable.of(names, traced, anchors, batch)
    form = forms.ROTATED_FORM if described.rotated else forms.CORNER_FORM
    every, end = tuple(range(table.width)), len(form) + table.parts[1].width
    return DecodedView(
        table, Columns(form, every[: len(form)], every[len(form) : end], extras=every[end:])
    )


def asking_for_a_spec(miss: UndecodedError, samples: Samples) -> UnrecognisedError:
    if not (image := samples.image):
        return miss
    blank_spec = template(samples.model, samples.usual(), image.name, image.size_axes)
    return UndecodedError(
        f"{miss.nearest_miss}. Give --head a preset, or a head spec such as this:\n\n{blank_spec}"
    )
