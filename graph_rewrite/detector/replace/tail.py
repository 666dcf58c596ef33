"""Cuts a recognised tail off, and puts the op in its place."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from boxforge.errors import InputError
from boxforge.graph.extract import prune, rename, unused_prefix
from boxforge.graph_rewrite.detector.levels import joined
from boxforge.graph_rewrite.detector.nms.run_time_rules import Element
from boxforge.graph_rewrite.detector.recognise import Recognition
from boxforge.graph_rewrite.detector.replace.kept_outputs import (
    Declared,
    gathered,
    in_use,
    kept_outputs,
)
from boxforge.graph_rewrite.detector.replace.table_nodes import box_nodes, column_nodes, score_nodes
from boxforge.models import copy_of, fed_inputs
from boxforge.ops import DECODE_NMS, DOMAIN, NMS, Op, nodes
from boxforge.ops.builder import Builder, Value
from boxforge.ops.decode_nms import to_attributes
from boxforge.ops.nms_common import THRESHOLD_INPUTS
from boxforge.ops.schema import Shape
from boxforge.rules import NmsRules

_STANDARD_OUTPUTS = 4
_THRESHOLDS = [one.name for one in THRESHOLD_INPUTS]


class Interface(NamedTuple):
    """How the new model departs from the original's inputs and the four standard outputs."""

    #: The source indices and the overflow count.
    extra_outputs: bool = False
    threshold_inputs: bool = False
    #: The original's own outputs, in place of the standard ones.
    keep_outputs: bool = False
    #: Rules that are no longer to come from the original's inputs.
    fixed_rules: Collection[str] = ()


_PLAIN = Interface()


def op_for(found: Recognition, rules: NmsRules) -> tuple[Op, dict[str, Any]]:
    is_top_k = found.rules.suppression == rules.suppression == "none" and not rules.max_per_class
    if is_top_k:
        rules = replace(rules, max_candidates=min(rules.max_candidates, rules.max_det))
    if found.head:
        return DECODE_NMS, to_attributes(found.head.coding, rules)
    kind = "rotated" if found.decoded.columns.rotated else "upright"
    return NMS, NMS.check_attributes({"box_kind": kind, **asdict(rules)})


def replace_tail(
    model: onnx.ModelProto, found: Recognition, rules: NmsRules, interface: Interface = _PLAIN
) -> onnx.ModelProto:
    """A new model."""
    result = _upstream(joined(model, found.joins), found)
    g = Builder(nodes.standard_opset(result), unused_prefix(result.graph, "boxforge_"))
    fed = dict(found.source_nms.fed if found.source_nms else {})
    for name in set(interface.fixed_rules).intersection(_THRESHOLDS):
        fed.pop(name, None)

    op, values = op_for(found, rules)
    operands, shapes = _operands(g, found)
    new_inputs = {name: g.fresh() for name in _THRESHOLDS if interface.threshold_inputs}
    if new_inputs or fed.keys() & set(_THRESHOLDS):
        values["thresholds"] = "inputs"
        for name in _THRESHOLDS:
            given = _element(g, fed[name]) if name in fed else g.op("Identity", [values[name]])
            operands.append(new_inputs.get(name, given.cast(np.float32)))
            shapes.append([1])
    infos = nodes.output_infos(op, values, shapes)
    ours = {info.name: g.fresh() for info in infos}
    names = [[one.name for one in group] for group in (operands, ours.values())]
    g.nodes.append(nodes.make_node(op, values, *names))
    nodes.install_function(result, g.nodes[-1], shapes)
    for info in infos:
        result.graph.value_info.add(name=ours[info.name].name, type=info.type)

    _finish_detections(g, found, ours, rules.max_det, fed.get("max_det"))
    declared = _outputs(g, found, infos, ours, rules.max_det, interface)
    others = [one for one in model.graph.output if one.name in found.other_outputs]
    _install(result.graph, g, declared, new_inputs, others)
    if interface.keep_outputs:
        order = [one.name for one in model.graph.output]
        result.graph.output.sort(key=lambda one: (*order, one.name).index(one.name))
    return result


def _upstream(model: onnx.ModelProto, found: Recognition) -> onnx.ModelProto:
    """The model as far as the cut, at an opset that our nodes can be written in."""
    names = [*found.shapes, *found.other_outputs]
    if found.head and found.head.rescaling:
        names.append(found.head.rescaling[1])
    result = copy_of(model)
    del result.graph.input[:], result.graph.output[:]
    result.graph.input.extend(fed_inputs(model))
    result.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    prune(result.graph)
    del result.functions[:]
    used = {(node.domain, node.op_type) for node in result.graph.node}
    result.functions.extend(
        one for one in model.functions if one.domain != DOMAIN or (one.domain, one.name) in used
    )
    return nodes.with_min_opset(result)


def _operands(g: Builder, found: Recognition) -> tuple[list[Value], list[Shape]]:
    if found.head:
        maps = found.head.maps
        return [Value(g, one) for one in maps], [[found.batch, *found.shapes[n][1:]] for n in maps]
    view, part = found.decoded, found.decoded.table.parts[0]
    anchors = found.shapes[part.name][part.anchor_axis]
    widths = len(view.columns.form), None if view.open_ended else found.class_count
    operands = [box_nodes(g, view), score_nodes(g, view, anchors)]
    return operands, [[found.batch, anchors, width] for width in widths]


def _element(g: Builder, element: Element) -> Value:
    return Value(g, element.input).reshape(-1).pick([element.position], axis=0)


def _finish_detections(
    g: Builder, found: Recognition, ours: dict[str, Value], rows: int, limit: Element | None
) -> None:
    """Brings the boxes to the model's units, applies a limit from an input, and adds the extras."""
    columns = found.decoded.columns
    scale = np.multiply(found.box_units, columns.pixels_per_unit)
    scale = scale * (found.head.scale if found.head else 1)
    if np.abs(scale - 1).max() > 1e-6:
        ours["det_boxes"] *= np.array([*scale, *scale, 1.0][: len(columns.form)])
    if found.head and found.head.rescaling:
        op_type, factor = found.head.rescaling
        ours["det_boxes"] = g.op(op_type, ours["det_boxes"], Value(g, factor))
    if limit:
        most = g.clamp(_element(g, limit).cast(np.float32), 0.0, float(rows)).cast(np.int32)
        ours["num_dets"] = g.op("Min", ours["num_dets"], most)
        used = in_use(ours, rows)
        ours["det_boxes"] = g.where(used.unsqueeze(2), ours["det_boxes"], 0.0)
        ours["det_scores"] = g.where(used, ours["det_scores"], 0.0)
        for name in ("det_classes", "det_indices"):
            ours[name] = g.where(used, ours[name], np.int32(0))
    if found.extras:
        extras = gathered(
            g, column_nodes(g, found.extras.table, found.extras.columns), ours["det_indices"]
        )
        ours["det_extras"] = g.where(in_use(ours, rows).unsqueeze(2), extras, 0.0)


def _outputs(
    g: Builder,
    found: Recognition,
    infos: Sequence[onnx.ValueInfoProto],
    ours: dict[str, Value],
    rows: int,
    interface: Interface,
) -> Declared:
    chosen = list(infos[:_STANDARD_OUTPUTS])
    if found.extras:
        shape = [found.batch, rows, len(found.extras.columns)]
        chosen.append(helper.make_tensor_value_info("det_extras", onnx.TensorProto.FLOAT, shape))
    declared = [(info, ours[info.name]) for info in chosen]
    if interface.keep_outputs:
        declared = kept_outputs(g, found, ours, rows)
    on_request = infos[_STANDARD_OUTPUTS:] if interface.extra_outputs else []
    return declared + [(info, ours[info.name]) for info in on_request]


def _install(
    graph: onnx.GraphProto,
    g: Builder,
    declared: Declared,
    new_inputs: dict[str, Value],
    other_outputs: Sequence[onnx.ValueInfoProto],
) -> None:
    """Adds the nodes, and gives the new inputs and outputs their public names."""
    public = {value.name: info.name for info, value in declared}
    public |= {value.name: name for name, value in new_inputs.items()}
    taken = {one.name for one in (*graph.input, *other_outputs)}
    for name in public.values():
        if name in taken:
            raise InputError(f"the model has an input or output named {name} of its own")
        taken.add(name)
    graph.input.extend(
        helper.make_tensor_value_info(one.name, onnx.TensorProto.FLOAT, [1])
        for one in new_inputs.values()
    )
    del graph.output[:]
    for info, value in declared:
        graph.output.add(name=value.name, type=info.type)
    graph.output.extend(other_outputs)
    prune(graph, [*graph.node, *g.nodes])
    rename(graph, public | {name: f"{name}_in_backbone" for name in public.values()})
