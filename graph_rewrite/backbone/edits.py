"""Replaces blocks of nodes, each only after onnxruntime has run it beside its replacement."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from boxforge.errors import InputError
from boxforge.graph_rewrite.backbone.wiring import Wiring, names_read
from boxforge.models import copy_of, open_session, run_session

#: Blocks share a session up to this many bytes of new weights.
_BATCH_BYTES = 16 << 20
_NAMES_SHOWN = 3


@dataclass
class Edit:
    old: list[onnx.NodeProto]
    new: list[onnx.NodeProto]
    #: The index of the old node whose place the new ones take.
    position: int
    #: The tensors that both make, and that the rest of the model may read.
    outputs: list[str]
    #: Values of the block's inputs, for each run of the proof.
    trials: list[dict[str, np.ndarray]]
    #: None demands identical bits.
    tolerance: np.ndarray | None = None
    weights: list[onnx.TensorProto] = field(default_factory=list)


#: Why each block was left, by the name of a tensor that it makes.
Left = dict[str, str]
#: An edit for each block that can be changed; it adds the others to `Left`.
Finder = Callable[[Wiring, Left], Iterator[Edit]]


def edit_until_settled(model: onnx.ModelProto, find: Finder) -> tuple[onnx.ModelProto, int, Left]:
    """The new model, the number of edits, and what was left. One edit may open the way to more."""
    count = 0
    disproved: Left = {}
    while True:
        wiring = Wiring(model)
        left: Left = {}
        proven = []
        edits = (edit for edit in find(wiring, left) if edit.outputs[-1] not in disproved)
        for batch in _batches(edits):
            for edit, holds in zip(batch, _prove(wiring, batch), strict=True):
                if holds:
                    proven.append(edit)
                else:
                    disproved[edit.outputs[-1]] = "onnxruntime did not confirm the replacement"
        if not proven:
            return model, count, left | disproved
        model, count = _apply(wiring, proven), count + len(proven)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def left_notes(left: Left, noun: str, kind: str) -> list[str]:
    """A sentence for each reason."""
    places = defaultdict(list)
    for name, reason in left.items():
        places[reason].append(name)
    return [
        f"Left {counted(len(names), noun)} {kind} (at {', '.join(names[:_NAMES_SHOWN])}"
        f"{', ...' if len(names) > _NAMES_SHOWN else ''}): {reason}."
        for reason, names in places.items()
    ]


def _batches(edits: Iterator[Edit]) -> Iterator[list[Edit]]:
    batch, size = [], 0
    for edit in edits:
        batch.append(edit)
        size += sum(4 * int(np.prod(weight.dims)) for weight in edit.weights)
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _prove(wiring: Wiring, edits: list[Edit]) -> list[bool]:
    model = wiring.empty_model()
    for number, edit in enumerate(edits):
        model.graph.input.extend(
            helper.make_tensor_value_info(f"{number}/in/{name}", onnx.TensorProto.FLOAT, None)
            for name in edit.trials[0]
        )
        reads = {name for node in edit.old for name in node.input} - edit.trials[0].keys()
        preparing, stored = wiring.constant_sources(reads)
        _add_side(model.graph, edit, number, "old", preparing + edit.old, stored)
        _add_side(model.graph, edit, number, "new", edit.new, edit.weights)
    holds = [True] * len(edits)
    try:
        # Optimised, onnxruntime would fold the old side too.
        session = open_session(model, optimise=False)
        for trials in zip(*(edit.trials for edit in edits), strict=True):
            feeds = {f"{n}/in/{name}": x for n, one in enumerate(trials) for name, x in one.items()}
            values = run_session(session, feeds)
            for n, edit in enumerate(edits):
                holds[n] &= all(
                    _agree(values[f"{n}/old/{name}"], values[f"{n}/new/{name}"], edit.tolerance)
                    for name in edit.outputs
                )
    except InputError:
        if len(edits) == 1:
            return [False]
        half = len(edits) // 2
        return _prove(wiring, edits[:half]) + _prove(wiring, edits[half:])
    return holds


def _add_side(
    graph: onnx.GraphProto,
    edit: Edit,
    number: int,
    side: str,
    nodes: list[onnx.NodeProto],
    weights: list[onnx.TensorProto],
) -> None:
    def renamed(name: str) -> str:
        return name and f"{number}/{'in' if name in edit.trials[0] else side}/{name}"

    for node in nodes:
        copy = graph.node.add(op_type=node.op_type, attribute=node.attribute)
        copy.input.extend(map(renamed, node.input))
        copy.output.extend(map(renamed, node.output))
    for weight in weights:
        graph.initializer.add().CopyFrom(weight)
        graph.initializer[-1].name = renamed(weight.name)
    for name in edit.outputs:
        graph.output.add(name=renamed(name))


def _agree(old: np.ndarray, new: np.ndarray, tolerance: np.ndarray | None) -> bool:
    if old.shape != new.shape or not (old.size and np.isfinite(old).all()):
        return False
    if tolerance is None:
        return old.tobytes() == new.tobytes()
    return bool((np.abs(old - new) <= tolerance).all())


def _apply(wiring: Wiring, edits: list[Edit]) -> onnx.ModelProto:
    old = [node for edit in edits for node in edit.old]
    removed = {node.output[0] for node in old}
    added = {edit.position: edit.new for edit in edits}
    preparing, stored = wiring.constant_sources(name for node in old for name in node.input)
    perhaps_unused = {node.output[0] for node in preparing} | {tensor.name for tensor in stored}

    nodes, needed = [], set(wiring.outputs)
    for position, node in reversed(list(enumerate(wiring.nodes))):
        name = node.output[0] if node.output else ""
        goes = name in removed or (name in perhaps_unused and name not in needed)
        for kept in reversed(added.get(position, []) if goes else [node]):
            nodes.append(kept)
            needed.update(names_read(kept))
    gone = (perhaps_unused - needed) | {name for node in old for name in node.output}
    gone -= {name for edit in edits for name in edit.outputs}

    model = copy_of(wiring.model)
    graph = model.graph
    del graph.node[:]
    graph.node.extend(reversed(nodes))
    for entries in (graph.initializer, graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name in gone:
                del entries[index]
    graph.initializer.extend(weight for edit in edits for weight in edit.weights)
    return model
