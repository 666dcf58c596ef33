"""Works out which map is which, and the strides and angle coding, by probing the decode."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from boxforge.graph_rewrite.node_kinds import UnrecognisedError, describe
from boxforge.graph_rewrite.tail import Arrays, Tail
from boxforge.graph_rewrite.views import AnchorRows, box_columns
from boxforge.oracle.decode import Logits, decode, sigmoid
from boxforge.rules import HeadCoding, shortest_float32

_WANTED = (
    "each level of an anchor-free DFL head has a box map, a class map and perhaps an angle map"
)


@dataclass(frozen=True)
class Head:
    #: In the order of the op's inputs.
    maps: tuple[str, ...]
    coding: HeadCoding
    class_count: int

    def logits(self, feeds: Arrays, image: int) -> Logits:
        return Logits.from_maps([feeds[name] for name in self.maps], self.coding, image)


def random_feeds(
    tail: Tail, blank: Arrays, rng: np.random.Generator, spread: float = 1.0
) -> dict[str, np.ndarray]:
    noise = {
        name: rng.standard_normal(blank[name].shape, np.float32) * np.float32(spread)
        for name in tail.head_maps
    }
    return {**blank, **noise}


def anchor_rows(tail: Tail, feeds: Arrays) -> AnchorRows:
    anchors = sum(height * width for height, width in _levels(tail, feeds))
    axes = {}
    for name, tensor in tail.run(tail.decoded, feeds).items():
        # An export may pad the anchors, to have enough for its TopK.
        fitting = [(size, -axis) for axis, size in enumerate(tensor.shape) if size >= anchors]
        if not fitting:
            raise UnrecognisedError(
                f"{name} {list(tensor.shape)} does not hold the boxes or scores of all {anchors} "
                f"anchors{where_decoding_ends(tail, name)}"
            )
        axes[name] = -min(fitting)[1]
    return AnchorRows(axes, anchors)


def where_decoding_ends(tail: Tail, tensor: str | None = None) -> str:
    readers = (n for n in tail.selecting if not tensor or tensor in {t.name for t in n.inputs})
    node = next(readers, None)
    return f", where it enters {describe(node)}" if node else ""


def fit_head(tail: Tail, blank: Arrays, rng: np.random.Generator) -> Head:
    """A guess, which `prove_decode` must confirm."""
    feeds = random_feeds(tail, blank, rng)
    rows = anchor_rows(tail, feeds)
    observed = rows.matrix(tail.run(tail.decoded, feeds))

    levels: list[tuple[int, dict[str, str]]] = []
    geometry = np.zeros(len(observed), bool)
    for names in _levels(tail, feeds).values():
        roles, first_anchor = {}, 0
        for name in names:
            shaken = feeds[name].copy()
            shaken[0] = rng.standard_normal(shaken.shape[1:])
            response = rows.matrix(tail.run(tail.decoded, feeds | {name: shaken}))
            changed = response != observed
            scores = sigmoid(shaken[0, 0].ravel())
            first_anchor = int(changed.any(axis=0).argmax())
            segment = response[:, first_anchor : first_anchor + len(scores)]
            whole = segment.shape[1] == len(scores)
            if whole and np.median(np.abs(segment - scores), axis=1).min() < 1e-5:
                roles["class"] = name
            else:
                roles["angle" if shaken.shape[1] == 1 else "box"] = name
                geometry |= changed.any(axis=1)
        if len(roles) != len(names) or not {"box", "class"} <= roles.keys():
            raise UnrecognisedError(
                f"of the maps {_shapes(names, feeds)}, exactly one should give class scores "
                f"through a plain sigmoid and one the boxes{where_decoding_ends(tail)}"
            )
        levels.append((first_anchor, roles))

    ordered = [roles for _, roles in sorted(levels, key=lambda level: level[0])]
    maps = tuple(one[role] for role in ("box", "class", "angle") for one in ordered if role in one)
    channels = {tuple(sorted((r, feeds[n].shape[1]) for r, n in one.items())) for one in ordered}
    sizes = dict(min(channels))
    if len(channels) != 1 or sizes["box"] % 4 or sizes["box"] < 8:
        raise UnrecognisedError(
            f"the head maps {_shapes(maps, feeds)} do not hold 4 distance distributions a cell"
        )
    kind = "rotated" if "angle" in sizes else "upright"
    unit = HeadCoding(kind, (1.0,) * len(ordered), sizes["box"] // 4, cell_offset=0)
    head = Head(maps, unit, sizes["class"])
    return replace(head, coding=_fit_coding(head.logits(feeds, 0), unit, observed[geometry]))


def _levels(tail: Tail, feeds: Arrays) -> dict[tuple[int, ...], list[str]]:
    levels: dict[tuple[int, ...], list[str]] = {}
    for name in tail.head_maps:
        levels.setdefault(feeds[name].shape[2:], []).append(name)
    if not levels or any(len(grid) != 2 or len(one) not in (2, 3) for grid, one in levels.items()):
        raise UnrecognisedError(
            f"its last layers give {_shapes(tail.head_maps, feeds)}, but {_WANTED}"
        )
    return levels


def _shapes(names: Sequence[str], feeds: Arrays) -> str:
    shown = ", ".join("x".join(map(str, feeds[name].shape)) for name in names[:6])
    return shown + (f" and {len(names) - 6} more" if len(names) > 6 else "") or "nothing"


def _fit_coding(logits: Logits, unit: HeadCoding, observed: np.ndarray) -> HeadCoding:
    if unit.rotated:
        scale, offset = _best_line([sigmoid(logits.angles)], observed)
        unit = replace(unit, angle_scale=_snap(scale, np.pi), angle_offset=_snap(offset, np.pi))
    in_cells = box_columns(decode(logits, unit).boxes)
    positions = np.stack([in_cells[name] for name in ("cx", "x1") if name in in_cells])
    ends = np.cumsum([height * width for height, width in logits.grids])[:-1]
    lines = [
        _best_line(list(level_positions), level_rows)
        for level_positions, level_rows in zip(
            np.split(positions, ends, axis=1), np.split(observed, ends, axis=1), strict=True
        )
    ]
    stride, shift = lines[0]
    strides = tuple(_snap(slope, 1) for slope, _ in lines)
    return replace(unit, strides=strides, cell_offset=_snap(shift / stride if stride else 0, 1))


def _best_line(features: Sequence[np.ndarray], rows: np.ndarray) -> tuple[float, float]:
    """Slope and intercept for the feature and row that lie closest to one line."""
    best = (np.inf, 0.0, 0.0)
    for feature in features:
        for row in rows[np.isfinite(rows).all(axis=1) & (rows.std(axis=1) > 0)]:
            slope, intercept = np.polyfit(feature, row.astype(np.float64), 1)
            residual = np.std(row - slope * feature) / np.std(row)
            best = min(best, (float(residual), float(slope), float(intercept)))
    return best[1], best[2]


def _snap(value: float, unit: float) -> float:
    """Removes the fit's noise from what is plainly a multiple of unit / 16."""
    nearest = round(value / unit * 16) / 16 * unit
    return shortest_float32(nearest if abs(value - nearest) < 2e-6 * max(1, abs(value)) else value)
