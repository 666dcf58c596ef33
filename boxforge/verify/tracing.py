"""Gives `trace_layers` the two graphs of a run, and a few of its images."""

from __future__ import annotations

from collections.abc import Sequence

from boxforge.artifact.model import default_thresholds
from boxforge.verify.feeding import Feeder, group_of
from boxforge.verify.layers import LayerTrace, trace_layers
from boxforge.verify.sides import OriginalSource, Source


def traced(
    reference: Source, other: Source, feeder: Feeder, indices: Sequence[int], precision: str
) -> LayerTrace:
    first, second = reference.facts.interface, other.facts.interface
    thresholds, feeds = default_thresholds(first) | default_thresholds(second), []
    for index in indices:
        fed = next(group_of(feeder, [index]).batches(reference.batch))[0]
        if isinstance(reference, OriginalSource):
            fed = reference.found.with_rules(fed, reference.facts.rules)
        feeds.append(fed | thresholds)
    return trace_layers(first, second, feeds, precision)
