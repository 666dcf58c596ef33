"""Holds the model's decode against the oracle's, for every anchor and class."""

from __future__ import annotations

import numpy as np

from boxforge.graph_rewrite.fit_head import Head, anchor_rows, random_feeds, where_decoding_ends
from boxforge.graph_rewrite.node_kinds import UnrecognisedError
from boxforge.graph_rewrite.tail import Arrays, Tail
from boxforge.graph_rewrite.views import AnchorRows, DecodedView, Quantity, box_columns, box_forms
from boxforge.oracle.decode import decode

Meaning = tuple[int, Quantity]

#: Logit spreads, from nearly uniform distributions to saturated ones.
_SPREADS = (1.0, 4.0, 16.0)
_SAMPLED_ANCHORS = 32


def prove_decode(tail: Tail, blank: Arrays, head: Head, rng: np.random.Generator) -> DecodedView:
    """Names every row of the decoded tensors, then checks each on fresh inputs."""
    feeds = random_feeds(tail, blank, rng)
    rows = anchor_rows(tail, feeds)
    meanings = _name_rows(rows.matrix(tail.run(tail.decoded, feeds)), _expected(head, feeds))
    for spread in _SPREADS:
        feeds = random_feeds(tail, blank, rng, spread)
        _check_rows(tail, rows, feeds, head, meanings)

    forms = []
    for image in range(len(blank[head.maps[0]])):
        held = [meaning[1] for meaning in meanings if meaning and meaning[0] == image]
        forms.append(_box_form(held, head, is_output=not tail.selecting))
    return DecodedView(rows, tuple(meanings), forms[0], head.class_count)


def _expected(head: Head, feeds: Arrays) -> dict[Meaning, np.ndarray]:
    expected: dict[Meaning, np.ndarray] = {}
    for image in range(len(feeds[head.maps[0]])):
        decoded = decode(head.logits(feeds, image), head.coding)
        expected |= {(image, name): one for name, one in box_columns(decoded.boxes).items()}
        expected |= {(image, label): one for label, one in enumerate(decoded.scores.T)}
    return expected


def _name_rows(observed: np.ndarray, expected: dict[Meaning, np.ndarray]) -> list[Meaning | None]:
    sample = np.linspace(0, observed.shape[1] - 1, _SAMPLED_ANCHORS).astype(int)
    names, table = list(expected), np.stack([column[sample] for column in expected.values()])
    return [
        names[np.abs(table - row[sample]).mean(axis=1).argmin()] if row.any() else None
        for row in observed
    ]


def _check_rows(
    tail: Tail, rows: AnchorRows, feeds: Arrays, head: Head, meanings: list[Meaning | None]
) -> None:
    expected = _expected(head, feeds)
    # A few float32 roundings of the largest coordinate.
    reach = max(np.abs(column).max() for column in expected.values())
    remaining = iter(meanings)
    for name, part in rows.parts(tail.run(tail.decoded, feeds)).items():
        for index, row in enumerate(part):
            meaning = next(remaining)
            quantity = meaning[1] if meaning else "padding"
            want = np.zeros(len(row))
            want[: rows.anchors] = expected[meaning] if meaning else 0
            tolerance = 2e-6 if isinstance(quantity, int) or quantity == "angle" else 3e-6 * reach
            error = np.nan_to_num(np.abs(row - want), nan=np.inf)
            if error.max() > tolerance:
                label = f"the score of class {quantity}" if isinstance(quantity, int) else quantity
                raise UnrecognisedError(
                    f"value {index} of {name}{where_decoding_ends(tail, name)} is nearest to "
                    f"{label} of a head with {head.coding.describe()}, but is off by "
                    f"{error.max():.3g} at anchor {error.argmax()}"
                )


def _box_form(held: list[Quantity], head: Head, is_output: bool) -> tuple[str, ...]:
    """An output's order is its meaning. Inside the graph, the proof of the NMS settles that."""
    columns = tuple(one for one in held if isinstance(one, str))
    labels = [one for one in held if isinstance(one, int)]
    if (labels if is_output else sorted(set(labels))) != list(range(head.class_count)):
        raise UnrecognisedError("its decode drops, repeats or reorders class scores")
    for form in box_forms(head.coding.rotated):
        if columns == form if is_output else set(form) <= set(columns):
            return form
    raise UnrecognisedError(f"its decode gives the box values {', '.join(columns) or 'nowhere'}")
