"""Finds why a build failed in what TensorRT logged, since its exceptions do not say."""

from __future__ import annotations

import re
from collections.abc import Iterable

from boxforge.errors import reason_of

_MOST_SHOWN = 3
#: How Polygraphy starts a message. Any other line goes on with the one before it.
_LEVEL = re.compile(r"\[([A-Z!])\] ")
_PARSING = re.compile(r"While parsing node number (\d+) \[(\w+) -> (.*)\]")
_REFUSAL = re.compile(r"In node (-?\d+) with name:.* and operator: ?(\w*) \(.*?\): (\w+): ?(.*)")


def explained(problem: str, log: Iterable[str]) -> str:
    lines = [line for line in log if line]
    errors = _errors(lines)
    # A process that dies logs no error, but its last words may tell why.
    reasons = _refused_nodes(errors) or errors or [reason_of(line) for line in lines[-1:]]
    reasons = [reason for reason in dict.fromkeys(reasons) if reason not in problem]
    if not reasons:
        return problem
    if (more := len(reasons) - _MOST_SHOWN) > 0:
        reasons[_MOST_SHOWN:] = [f"and {more} more, which --verbose shows"]
    return f"{problem.rstrip('.')}: {'; '.join(reasons)}"


def _errors(lines: Iterable[str]) -> list[str]:
    messages: list[list[str]] = []
    is_error = False
    for line in lines:
        if level := _LEVEL.match(line):
            if is_error := level[1] == "E":
                messages.append([line[level.end() :]])
        elif is_error:
            messages[-1].append(line)
    texts = (" ".join(message) for message in messages)
    return [reason_of(text) for text in texts if not re.search("--- (Begin|End) node ---", text)]


def _refused_nodes(errors: list[str]) -> list[str]:
    """The parser's own summary. Nodes that fail alike are named once."""
    outputs = {node[1]: node[3] for node in map(_PARSING.search, errors) if node}
    refused: dict[tuple[str, str], list[str]] = {}
    for refusal in filter(None, map(_REFUSAL.match, errors)):
        number, operator, code, detail = refusal.groups()
        is_bare_assertion = detail in ("", "false")
        reason = code if is_bare_assertion else f"{code}: {detail}"
        node = f"the {operator} node" if operator else "the graph"
        place = f"{node} that makes {outputs[number]}" if number in outputs else node
        refused.setdefault((operator, reason), []).append(place)
    return [
        f"at {places[0]}{f', and {len(places) - 1} more' if places[1:] else ''}, {reason}"
        for (_, reason), places in refused.items()
    ]
