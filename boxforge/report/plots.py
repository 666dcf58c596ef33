"""The plots of drift. Places are percentages, so that their text keeps its size at any width."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from boxforge.boxes import as_rotated
from boxforge.report.axes import PlotAxis
from boxforge.report.text import figure
from boxforge.verify.diagnose.evidence import EDGES, DriftHistogram, Evidence, PairSample
from boxforge.verify.matching import corner_distance

_BOX, _SCORE = "Corner drift, px", "Score drift"
Points = tuple[np.ndarray, np.ndarray]


@dataclass
class Plot:
    title: str
    x: PlotAxis
    y: PlotAxis
    #: Each is a CSS class and an SVG path, in a square of 100.
    paths: list[tuple[str, str]] = field(default_factory=list)
    #: Each is a text, its place, and the end of it that lies there.
    notes: list[tuple[str, float, float, str]] = field(default_factory=list)

    def line(self, style: str, x: ArrayLike, y: ArrayLike) -> None:
        if places := self._places(x, y):
            self.paths.append((style, "M" + " ".join(places)))

    def dots(self, style: str, x: ArrayLike, y: ArrayLike) -> None:
        """Strokes of no length, which stay round however the plot is stretched."""
        if places := dict.fromkeys(self._places(x, y)):
            self.paths.append((style, "".join(f"M{place}h0" for place in places)))

    def _places(self, x: ArrayLike, y: ArrayLike) -> list[str]:
        across, down = self.x.place(x).tolist(), (100 - self.y.place(y)).tolist()
        return [f"{a:.1f},{b:.1f}" for a, b in zip(across, down, strict=True)]


def drift_plots(evidence: Evidence, tolerance: Mapping[str, float]) -> list[Plot]:
    sides, plots = list(evidence.sides.values()), []
    samples = [(side.matched, side.altered) for side in sides]
    if any(values.seen for pair in samples for values in pair):
        boxes = [(_box_points(a), _box_points(b)) for a, b in samples]
        scores = [(_score_points(a), _score_points(b)) for a, b in samples]
        pixels, share, score = (tolerance[key] for key in ("box_pixels", "box_share", "score"))
        words = f"{figure(pixels)} px + {figure(100 * share)}%" if share else f"{figure(pixels)} px"
        plots += [
            _scatter("Box drift by size", "Longer side, px", _BOX, boxes, (pixels, share), words),
            _scatter("Score drift by score", "Score", _SCORE, scores, (score, 0), figure(score)),
        ]
    if any(side.matched.seen for side in sides):
        box, score = tolerance["median_box_pixels"], tolerance["median_score"]
        plots += [
            _cumulative("Box drift of all matches", _BOX, [side.box for side in sides], box),
            _cumulative(
                "Score drift of all matches", _SCORE, [side.score for side in sides], score
            ),
        ]
    return plots


def _box_points(sample: PairSample) -> Points:
    reference, found = sample.boxes
    return as_rotated(reference)[:, 2:4].max(axis=1), corner_distance(reference, found)


def _score_points(sample: PairSample) -> Points:
    reference, found = sample.scores
    return reference, np.abs(reference - found)


def _scatter(
    title: str,
    across: str,
    up: str,
    sides: Sequence[tuple[Points, Points]],
    limit: tuple[float, float],
    words: str,
) -> Plot:
    """Each side has its matched and its altered pairs. `limit` is a constant and a slope."""
    every_x, every_y = np.hstack([points for side in sides for points in side])
    x = PlotAxis.linear(across, every_x)
    along = x.low + (x.high - x.low) * np.linspace(0, 1, 25) ** 2
    allowed = limit[0] + limit[1] * along
    plot = Plot(title, x, PlotAxis.logarithmic(up, np.append(every_y, allowed)))
    plot.line("beyond", [x.low, *along, x.high], [np.inf, *allowed, np.inf])
    plot.line("limit", along, allowed)
    for index, (matched, altered) in enumerate(sides):
        is_over = ~(altered[1] <= limit[0] + limit[1] * altered[0])
        plot.dots("dots altered", altered[0][is_over], altered[1][is_over])
        plot.dots(f"dots side{index}", *np.hstack([matched, altered]))
    plot.paths.sort(key=lambda path: "side" in path[0])  # No ring may hide another side's dot.
    height = round(100 - float(plot.y.place(allowed[-1])), 1)
    plot.notes.append((f"tolerance {words}", 99, height, "end"))
    return plot


def _cumulative(
    title: str, label: str, sides: Sequence[DriftHistogram], median_limit: float
) -> Plot:
    used = [EDGES[side.counts > 0] for side in sides]
    x = PlotAxis.logarithmic(label, np.concatenate([*used, [median_limit]]))
    plot = Plot(title, x, PlotAxis.linear("Matches within it", [100], "%"))
    # A curve that enters this corner has its median beyond the limit.
    plot.line("beyond", [median_limit, median_limit, np.inf, np.inf], [0, 50, 50, 0])
    plot.line("limit", [median_limit, median_limit, np.inf], [0, 50, 50])
    for index, (side, ends) in enumerate(zip(sides, used, strict=True)):
        if len(ends):
            shares = 100 * side.counts[side.counts > 0].cumsum() / side.counts.sum()
            steps = np.repeat([0, *shares], 2)
            plot.line(f"curve side{index}", [0, *np.repeat(ends, 2), np.inf], steps)
    plot.notes.append((f"limit for the median {figure(median_limit)}", 99, 50, "end"))
    return plot
