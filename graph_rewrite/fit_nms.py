"""Recovers the rules of a model's own NMS, and proves them on fresh scenes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from boxforge.graph_rewrite.accounting import (
    Findings,
    Trace,
    account,
    check_anchors_alike,
    check_count_limits,
)
from boxforge.graph_rewrite.fit_outputs import fit_outputs
from boxforge.graph_rewrite.nms_probe import Hypothesis, NmsProbe, Trial
from boxforge.graph_rewrite.node_kinds import UnrecognisedError
from boxforge.graph_rewrite.quirks import suspected_quirks
from boxforge.graph_rewrite.scenes import Scene, SceneMaker
from boxforge.graph_rewrite.tail import Tail
from boxforge.graph_rewrite.views import DetectionView, side_by_side
from boxforge.ops.bodies.selection import TOP_K_LIMIT
from boxforge.rules import ExportQuirks, NmsRules

_MOST_CANDIDATES = 1500
_PROVEN_PAIRS = 240
_ATTEMPTS_TO_DECIDE = 2000
#: In px^4. Below it, not even boxes of half a pixel are affected.
_NEGLIGIBLE_EPSILON = 1e-6

SceneRecipe = Callable[[], Scene]


@dataclass(frozen=True)
class SourceNms:
    #: The rules for the replacement.
    rules: NmsRules
    #: The export as it is, quirks and all.
    proven: Hypothesis
    view: DetectionView
    #: Where the replacement deliberately differs.
    departures: tuple[str, ...]


def fit_nms(tail: Tail, probe: NmsProbe) -> SourceNms:
    maker = probe.maker
    trace = _trace(tail, probe)
    findings = account(trace)
    check_anchors_alike(tail, probe.feeds([maker.scattered(1)]), len(maker.points))
    thresholds = sorted(findings.score_thresholds) or [0.0]
    if not 0 <= thresholds[-1] < maker.lowest_score or not 0 <= findings.iou_threshold <= 1:
        raise UnrecognisedError("its score or overlap threshold is out of range")
    maker.lowest_score = thresholds[-1]

    few = maker.scattered(7, first_class=maker.class_count // 2)
    outputs = probe.outputs([few])
    view = fit_outputs(outputs, probe.batch, maker.detections(few), maker.class_count)
    max_det = len(side_by_side(view.tables, outputs, 0))
    fullest = maker.scattered(_MOST_CANDIDATES)
    outputs = probe.outputs([fullest])
    padded = max_det == len(side_by_side(view.tables, outputs, 0))
    max_det = max(max_det if padded else len(view.read(outputs, 0)), 1)
    check_count_limits(findings, max_det)

    cap = findings.candidate_cap if findings.candidate_cap < len(maker.points) else 0
    base = NmsRules(thresholds[-1], findings.iou_threshold, max_det)
    surviving = list(_hypotheses(base, suspected_quirks(trace, cap), maker))
    if 0 < findings.kept_limit < min(max_det, cap or len(maker.points)):
        surviving = _with_a_limit_for_each_class(probe, view, surviving, findings.kept_limit)
    for _ in range(3):
        surviving = _test(probe, view, partial(maker.crowded, _objects(max_det)), surviving)
    surviving = _tell_apart(probe, view, surviving)
    # Nothing below has had a say in the choice, but for one among hypotheses that all still fit.
    for recipe in _proof_scenes(probe, surviving[0], thresholds):
        surviving = _test(probe, view, recipe, surviving)

    rules, quirks = surviving[0].rules, surviving[0].quirks
    departures = list(_departures(quirks, findings))
    if not padded and max_det > 0.9 * len(fullest.anchors):
        rules = replace(rules, max_det=min(len(maker.points), TOP_K_LIMIT))
        departures.append(f"the export returns any number of detections, we {rules.max_det}")
    rules = replace(rules, max_candidates=max(rules.max_candidates, cap))
    return SourceNms(rules, surviving[0], view, tuple(departures))


def prove_at_another_shape(tail: Tail, probe: NmsProbe, source: SourceNms) -> None:
    """The rules must be the same there, although the quirks may scale with the image."""
    rules, known = source.proven.rules, source.proven.quirks
    here = suspected_quirks(_trace(tail, probe), known.candidate_cap)
    quirks = replace(
        known,
        epsilon=known.epsilon and here.epsilon,
        class_offset=known.class_offset and here.class_offset,
    )
    probe.maker.lowest_score = rules.score_threshold
    recipe = partial(probe.maker.crowded, _objects(rules.max_det))
    _test(probe, source.view, recipe, [Hypothesis(rules, quirks)])


def _trace(tail: Tail, probe: NmsProbe) -> Trace:
    crowd = probe.maker.crowded(40)
    runners_up = 1 / (1 + (1 / crowd.scores - 1) * probe.maker.RUNNER_UP_ODDS)
    return Trace(tail, probe.feeds([crowd]), [*crowd.scores, *runners_up])


def _objects(max_det: int) -> int:
    return min(max(max_det // 3, 1), 50)


def _hypotheses(base: NmsRules, suspected: ExportQuirks, maker: SceneMaker) -> Iterator[Hypothesis]:
    """The plainest first, so that it wins where two do the same."""
    # A shift much smaller than the image would not be a way to keep classes apart.
    separates = maker.class_count > 1 and abs(suspected.class_offset) > maker.points.max() / 2
    offset = suspected.class_offset if separates else 0.0
    epsilon = suspected.epsilon if suspected.epsilon > _NEGLIGIBLE_EPSILON else 0.0
    measures = dict.fromkeys([("iou", 0.0), ("probiou", epsilon), ("probiou", 0.0)])
    scopes = [False] if maker.class_count == 1 or offset else [False, True]
    for (overlap, epsilon), suppression, agnostic in itertools.product(
        measures, ("greedy", "fast"), scopes
    ):
        yield Hypothesis(
            replace(base, overlap=overlap, suppression=suppression, class_agnostic=agnostic),
            replace(suspected, epsilon=epsilon, class_offset=offset),
        )


def _with_a_limit_for_each_class(
    probe: NmsProbe, view: DetectionView, hypotheses: list[Hypothesis], limit: int
) -> list[Hypothesis]:
    limited = [replace(one, rules=replace(one.rules, max_per_class=limit)) for one in hypotheses]
    return _test(probe, view, partial(probe.maker.of_one_class, 2 * limit + 8), limited)


def _tell_apart(
    probe: NmsProbe, view: DetectionView, hypotheses: list[Hypothesis]
) -> list[Hypothesis]:
    """Random scenes may fit several sets of rules, so each rival gets a scene made to decide."""
    while rivals := [one for one in hypotheses if _effect(one) != _effect(hypotheses[0])]:
        scene = _deciding_scene(probe.maker, hypotheses, rivals[0])
        hypotheses = _test(probe, view, partial(scene.take, slice(None)), hypotheses)
    return hypotheses


def _effect(hypothesis: Hypothesis) -> NmsRules | None:
    """None where the limits leave suppression nothing to do."""
    rules = hypothesis.rules
    one_a_class = rules.max_per_class == 1 and not rules.class_agnostic
    return None if one_a_class or rules.max_det == 1 or rules.iou_threshold == 1 else rules


def _deciding_scene(maker: SceneMaker, hypotheses: list[Hypothesis], rival: Hypothesis) -> Scene:
    for spread in np.exp(maker.rng.uniform(-5, 1.5, _ATTEMPTS_TO_DECIDE)):
        trial = Trial(maker, maker.crowded(1, copies=12, spread=spread), hypotheses)
        if trial.disagreement(rival, trial.expected(hypotheses[0])):
            return trial.scene
    raise UnrecognisedError(
        f"no scene shows whether its NMS is ({hypotheses[0].rules.describe()}) "
        f"or ({rival.rules.describe()})"
    )


def _proof_scenes(
    probe: NmsProbe, hypothesis: Hypothesis, thresholds: list[float]
) -> Iterator[SceneRecipe]:
    maker, rules = probe.maker, hypothesis.rules
    room = min(rules.max_det, hypothesis.quirks.candidate_cap or rules.max_det, 300)
    pairs = max(room // 2, 1)
    for _ in range(min(-(-_PROVEN_PAIRS // pairs), 12)):
        yield partial(maker.near_overlap, pairs, rules.iou_threshold, hypothesis.judge_pairs)
    yield partial(maker.near_score, thresholds)
    for first_class in range(0, maker.class_count, room):
        count = min(room, maker.class_count + 8)
        yield partial(maker.scattered, count, first_class)
        yield partial(maker.just_under, thresholds, count, first_class)
    overfull = min(rules.max_det * 5 // 4 + 8, _MOST_CANDIDATES)
    yield partial(maker.scattered, overfull)
    yield partial(maker.of_one_class, overfull)
    yield partial(maker.scattered, 0)
    yield partial(maker.crowded, 60)


def _test(
    probe: NmsProbe, view: DetectionView, recipe: SceneRecipe, hypotheses: list[Hypothesis]
) -> list[Hypothesis]:
    """The hypotheses that predict the model's detections, with a scene for each image."""
    trials = [Trial(probe.maker, recipe(), hypotheses) for _ in range(min(probe.batch, 2))]
    outputs = probe.outputs([trial.scene for trial in trials])
    misses = [
        sum(
            trials[image % len(trials)].disagreement(hypothesis, view.read(outputs, image))
            for image in range(probe.batch)
        )
        for hypothesis in hypotheses
    ]
    if min(misses) > 0:
        nearest = hypotheses[misses.index(min(misses))].rules
        raise UnrecognisedError(
            f"its NMS follows no known rules. The nearest ({nearest.describe()}) differs in "
            f"{min(misses)} detections of a scene with {len(trials[0].scene.anchors)} candidates"
        )
    return [hypothesis for hypothesis, count in zip(hypotheses, misses, strict=True) if not count]


def _departures(quirks: ExportQuirks, findings: Findings) -> Iterator[str]:
    if quirks.epsilon:
        yield (
            f"the export's ProbIoU has an epsilon worth {quirks.epsilon:.3g} px^4, which merges "
            "small boxes; ours has none"
        )
    if quirks.class_offset:
        yield (
            f"the export keeps classes apart by shifting each {quirks.class_offset:.5g} px; "
            "we compare class ids"
        )
    if quirks.candidate_cap:
        yield (
            f"the export silently drops all but its best {quirks.candidate_cap} candidates; "
            "we apply the cap in the rules, and count any overflow"
        )
    if findings.inclusive:
        yield "the export counts a value that equals its threshold as above it; we do not"
