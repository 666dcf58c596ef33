"""Tries every rule on every chain, and writes in the replacements that are proven."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
from onnx import numpy_helper

from boxforge.errors import InputError
from boxforge.graph_rewrite.layers import geometry_tensors
from boxforge.graph_rewrite.normalise.editing import Names, prune, set_nodes
from boxforge.graph_rewrite.user_rules.comparison import Disproven
from boxforge.graph_rewrite.user_rules.graph import Chain, Graph
from boxforge.graph_rewrite.user_rules.matching import Match, match
from boxforge.graph_rewrite.user_rules.proof import Prover
from boxforge.models import copy_of
from boxforge.ops.chains import Decline, Operand, Rule
from boxforge.ops.inference import describe
from boxforge.ops.nodes import attach_function, function_for, make_node
from boxforge.ops.schema import DOMAIN, Op
from boxforge.ops.user_nodes import user_nodes

_MOST_SHOWN = 8
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    op: str
    #: The types of the chain's nodes, and the name of the last.
    chain: str
    at: str
    #: Why it was left.
    reason: str = ""
    #: What a replacement asks of the dynamic sizes.
    limits: tuple[str, ...] = ()

    def describe(self) -> str:
        if self.reason:
            return f"{self.chain} at {self.at} is not {self.op}: {self.reason}"
        return f"{self.chain} at {self.at} is now {self.op}"


@dataclass(frozen=True)
class RuleReport:
    replaced: tuple[Outcome, ...] = ()
    #: The near misses.
    left: tuple[Outcome, ...] = ()
    #: For each rule that was disproven, and so replaced nothing: the evidence.
    wrong: tuple[Outcome, ...] = ()
    #: The rules whose chains the model does not have.
    unmatched: tuple[str, ...] = ()

    def replaced_lines(self) -> list[str]:
        counts = Counter((one.op, one.chain) for one in self.replaced)
        limits = dict.fromkeys((one.op, limit) for one in self.replaced for limit in one.limits)
        lines = [
            f"{op} replaces {count} x {chain}, proven on fresh inputs"
            for (op, chain), count in counts.items()
        ]
        return lines + [f"{op} limits the dynamic sizes: {limit}" for op, limit in limits]

    def left_lines(self) -> list[str]:
        more = len(self.left) - _MOST_SHOWN
        lines = [one.describe() for one in self.left[:_MOST_SHOWN]]
        return [*lines, *[f"and {more} more chains"] * (more > 0), *self.unmatched]

    def wrong_lines(self) -> list[str]:
        return [
            f"the rule of {one.op} is WRONG, and replaced nothing. In {one.chain} at {one.at}, "
            f"{one.reason}"
            for one in self.wrong
        ]


def has_a_chain(model: onnx.ModelProto, ops: Mapping[str, Op] | Iterable[Op]) -> bool:
    rules = _rules_of(ops)
    graph = Graph(model) if rules else None
    return any(graph and graph.chains(rule.chain) for _, rule in rules)


def apply_rules(
    model: onnx.ModelProto, ops: Mapping[str, Op] | Iterable[Op]
) -> tuple[onnx.ModelProto, RuleReport]:
    """The model itself, if nothing is replaced. Longer chains go first."""
    if not (rules := _rules_of(ops)):
        return model, RuleReport()
    graph, taken, matches = Graph(model), set[int](), list[Match]()
    prover, left, wrong, unmatched = Prover(graph), list[tuple[Op, Chain, str]](), [], []
    has_our_ops = any(node.domain == DOMAIN for node in graph.nodes)
    geometry = geometry_tensors(model) if has_our_ops else set()

    def outcome(op: Op, chain: Chain, reason: str = "") -> Outcome:
        nodes = [graph.nodes[position] for position in chain]
        types = " -> ".join(node.op_type for node in nodes)
        return Outcome(op.name, types, nodes[-1].name or nodes[-1].output[0], reason)

    for op, rule in rules:
        proven, own = list[Match](), set(taken)
        if not (chains := graph.chains(rule.chain)):
            unmatched.append(f"the model has no {' -> '.join(rule.chain)} for {op.name}")
        for chain in (one for one in chains if own.isdisjoint(one)):
            try:
                if any(graph.nodes[position].output[0] in geometry for position in chain):
                    raise Decline("it works on boxes or scores, and those stay as they were proven")
                prover.prove(found := match(graph, op, rule, chain))
                proven.append(found)
                own.update(chain)
            except Decline as reason:
                left.append((op, chain, str(reason)))
            except Disproven as evidence:
                wrong.append(outcome(op, chain, str(evidence)))
                break
        else:
            matches, taken = matches + proven, own
    report = RuleReport(
        tuple(replace(outcome(one.op, one.chain), limits=one.limits) for one in matches),
        tuple(outcome(*one) for one in left if not taken.issuperset(one[1])),
        tuple(wrong),
        tuple(unmatched),
    )
    for line in report.wrong_lines():
        _log.warning("%s", line)
    return (_replaced(graph, matches) if matches else model), report


def _rules_of(ops: Mapping[str, Op] | Iterable[Op]) -> list[tuple[Op, Rule]]:
    rules = []
    for op in ops.values() if isinstance(ops, Mapping) else ops:
        for rule in op.rules if isinstance(op.rules, (tuple, list)) else [op.rules]:
            if not isinstance(rule, Rule):
                raise InputError(f"the rules of {op.name} must be a list of Rule")
            for kind in (one for link in rule.chain for one in link.split("|")):
                if not onnx.defs.has(kind):
                    raise InputError(
                        f"a rule of {op.name} names {kind!r}, which is no ONNX operator"
                    )
            rules.append((op, rule))
    return sorted(rules, key=lambda one: -len(one[1].chain))


def _replaced(graph: Graph, matches: Sequence[Match]) -> onnx.ModelProto:
    result, names, nodes = copy_of(graph.model), Names(graph.model.graph), list(graph.nodes)
    bare = {node.op_type for node in user_nodes(result) if not function_for(result, node)}
    for one in matches:
        label, inputs = names.fresh(one.op.name), []
        for given, slot in zip(one.inputs, one.op.input_slots(one.values), strict=True):
            if isinstance(given, Operand):
                inputs.append(given.name)
            else:
                inputs.append(names.fresh(f"{label}_{slot.name}"))
                result.graph.initializer.append(numpy_helper.from_array(given, inputs[-1]))
        node = make_node(one.op, one.values, inputs, [info.name for info in one.outputs])
        node.name = label
        attach_function(result, node, one.function, as_overload=one.op.name in bare)
        describe(result.graph, one.outputs)
        nodes[one.chain[-1]] = node
    set_nodes(result.graph, nodes)
    prune(result.graph)
    return result
