"""Tries every rule on every chain, and writes in the replacements that are proven."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_graphsurgeon as gs

from boxforge.errors import InputError
from boxforge.graph.edit import Names, import_nodes, replace_inputs, replace_nodes, to_model
from boxforge.graph.query import label
from boxforge.graph_rewrite.layers import geometry_tensors
from boxforge.graph_rewrite.user_rules.chain_proof import Disproven, Prover
from boxforge.graph_rewrite.user_rules.matching import RuleMatch, match
from boxforge.graph_rewrite.user_rules.views import Chain, ModelView
from boxforge.ops.chains import Decline, Operand, Rule
from boxforge.ops.inference import describe
from boxforge.ops.nodes import attach_function, function_for, make_node
from boxforge.ops.schema import DOMAIN, Op
from boxforge.ops.user_nodes import user_nodes

_MOST_SHOWN = 8
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChainOutcome:
    op: str
    #: The types of the chain's nodes, and the name of the last.
    chain: str
    at: str
    #: Why it was left.
    reason: str = ""
    #: What a replacement asks of the dynamic sizes.
    limits: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, op: Op, chain: Chain, reason: str = "", limits: tuple[str, ...] = ()
    ) -> ChainOutcome:
        types = " -> ".join(node.op for node in chain)
        return cls(op.name, types, label(chain[-1]), reason, limits)


@dataclass(frozen=True)
class RuleReport:
    replaced: tuple[ChainOutcome, ...] = ()
    #: The near misses.
    left: tuple[ChainOutcome, ...] = ()
    #: For each rule that was disproven, and so replaced nothing: the evidence.
    wrong: tuple[ChainOutcome, ...] = ()
    #: The rules whose chains the model does not have.
    unmatched: tuple[str, ...] = ()

    def replaced_lines(self) -> list[str]:
        counts = Counter((done.op, done.chain) for done in self.replaced)
        limits = dict.fromkeys((done.op, limit) for done in self.replaced for limit in done.limits)
        lines = [
            f"{op} replaces {count} x {chain}, proven on fresh inputs"
            for (op, chain), count in counts.items()
        ]
        return lines + [f"{op} limits the dynamic sizes: {limit}" for op, limit in limits]

    def left_lines(self) -> list[str]:
        lines = [f"{miss.chain} at {miss.at} is not {miss.op}: {miss.reason}" for miss in self.left]
        if len(lines) > _MOST_SHOWN:
            lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN} more chains"]
        return [*lines, *self.unmatched]

    def wrong_lines(self) -> list[str]:
        return [
            f"the rule of {case.op} is WRONG, and replaced nothing. In {case.chain} at {case.at}, "
            f"{case.reason}"
            for case in self.wrong
        ]


def has_a_chain(model: onnx.ModelProto, ops: Mapping[str, Op] | Iterable[Op]) -> bool:
    rules = checked_rules(ops)
    view = ModelView(model) if rules else None
    return any(view and view.chains(rule.chain) for _, rule in rules)


def apply_rules(
    model: onnx.ModelProto, ops: Mapping[str, Op] | Iterable[Op]
) -> tuple[onnx.ModelProto, RuleReport]:
    """The model itself, if nothing is replaced. Longer chains go first."""
    if not (rules := checked_rules(ops)):
        return model, RuleReport()
    view, taken, matches = ModelView(model), set[int](), list[RuleMatch]()
    prover, left, wrong, unmatched = Prover(view), list[tuple[Op, Chain, str]](), [], []
    has_our_ops = any(node.domain == DOMAIN for node in view.graph.nodes)
    geometry = geometry_tensors(view.graph) if has_our_ops else set()
    for op, rule in rules:
        proven, own = list[RuleMatch](), set(taken)
        if not (chains := view.chains(rule.chain)):
            unmatched.append(f"the model has no {' -> '.join(rule.chain)} for {op.name}")
        for chain in (chain for chain in chains if own.isdisjoint(map(id, chain))):
            try:
                if any(node.outputs[0].name in geometry for node in chain):
                    raise Decline("it works on boxes or scores, and those stay as they were proven")
                prover.prove(found := match(view, op, rule, chain))
                proven.append(found)
                own.update(map(id, chain))
            except Decline as reason:
                left.append((op, chain, str(reason)))
            except Disproven as evidence:
                wrong.append(ChainOutcome.of(op, chain, str(evidence)))
                break
        else:
            matches, taken = matches + proven, own
    report = RuleReport(
        tuple(ChainOutcome.of(found.op, found.chain, limits=found.limits) for found in matches),
        tuple(ChainOutcome.of(*miss) for miss in left if not taken.issuperset(map(id, miss[1]))),
        tuple(wrong),
        tuple(unmatched),
    )
    for line in report.wrong_lines():
        _log.warning("%s", line)
    return (_replaced(view, matches) if matches else model), report


def checked_rules(ops: Mapping[str, Op] | Iterable[Op]) -> list[tuple[Op, Rule]]:
    rules = []
    for op in ops.values() if isinstance(ops, Mapping) else ops:
        for rule in op.rules if isinstance(op.rules, (tuple, list)) else [op.rules]:
            if not isinstance(rule, Rule):
                raise InputError(f"the rules of {op.name} must be a list of Rule")
            for kind in (kind for link in rule.chain for kind in link.split("|")):
                if not onnx.defs.has(kind):
                    raise InputError(
                        f"a rule of {op.name} names {kind!r}, which is no ONNX operator"
                    )
            rules.append((op, rule))
    return sorted(rules, key=lambda pair: -len(pair[1].chain))


def _replaced(view: ModelView, matches: Sequence[RuleMatch]) -> onnx.ModelProto:
    graph, model, names = view.graph, view.model, Names(view.graph)
    calls, constants = {}, {}
    for found in matches:
        name, inputs = names.numbered(found.op.name), []
        for given, slot in zip(found.inputs, found.op.input_slots(found.values), strict=True):
            if isinstance(given, Operand):
                inputs.append(given.name)
            else:
                inputs.append(names.numbered(f"{name}_{slot.name}"))
                constants[inputs[-1]] = gs.Constant(inputs[-1], given)
        calls[name] = make_node(found.op, found.values, inputs, [n.name for n in found.outputs])
        calls[name].name = name
    for found, node in zip(matches, import_nodes(graph, list(calls.values())), strict=True):
        replace_inputs(node, constants)
        replace_nodes(graph, found.chain[-1:], [node])
    result = to_model(graph.cleanup(), model)

    bare = {node.op_type for node in user_nodes(model) if not function_for(model, node)}
    placed = {node.name: node for node in result.graph.node}
    for found, name in zip(matches, calls, strict=True):
        if name in placed:  # A chain may have led to no output.
            attach_function(result, placed[name], found.function, as_overload=found.op.name in bare)
            describe(result.graph, found.outputs)
    return result
