"""Recovers the rules of a model's own NMS, and proves them on fresh scenes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np

from boxforge.graph_rewrite.accounting import (
    Findings,
    Trace,
    account,
    check_anchors_alike,
    check_count_limits,
)
from boxforge.graph_rewrite.caps import Caps, read_caps
from boxforge.graph_rewrite.fit_outputs import fit_outputs, with_length_and_order
from boxforge.graph_rewrite.nms_probe import Hypothesis, NmsProbe, Trial
from boxforge.graph_rewrite.node_kinds import UnrecognisedError
from boxforge.graph_rewrite.quirks import suspected_quirks
from boxforge.graph_rewrite.run_time_rules import Element, rules_fed, with_rules
from boxforge.graph_rewrite.scenes import Scene, SceneMaker
from boxforge.graph_rewrite.views import DetectionView, side_by_side
from boxforge.ops import NMS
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
    #: The images that the export has an NMS of their own for.
    lanes: int
    #: The rules that come from inputs. `rules` has values to check them with.
    fed: Mapping[str, Element]


def fit_nms(probe: NmsProbe, marked: Mapping[Element, float]) -> SourceNms:
    """`marked` are the values of other inputs that the probe is set to."""
    maker = probe.maker
    trace = _trace(probe)
    findings = account(trace, maker.class_count)
    check_anchors_alike(probe.span, probe.feeds([maker.table(maker.scattered(1))]), maker.anchors)
    # A model that keeps scores of 0 and above keeps nothing of use that we do not.
    thresholds = sorted({max(one, 0.0) for one in findings.score_thresholds}) or [0.0]
    if thresholds[-1] >= maker.lowest_score or not 0 <= findings.iou_threshold <= 1:
        raise UnrecognisedError("its score or overlap threshold is out of range")
    maker.lowest_score = thresholds[-1]

    view, fullest = fit_outputs(probe), maker.scattered(_MOST_CANDIDATES)
    outputs = probe.outputs([fullest])
    view = with_length_and_order(view, probe.outputs([maker.scattered(1)]), outputs)
    padded = view.spare_rows is None
    max_det = max(len(side_by_side(view.lists, outputs, 0) if padded else view.read(outputs, 0)), 1)
    check_count_limits(findings, max_det)

    base = NmsRules(thresholds[-1], findings.iou_threshold, max_det, multi_label=maker.multi_label)
    caps = _caps(probe, findings, max_det)
    quirks = suspected_quirks(trace, maker.columns.pixels_per_unit)
    quirks = replace(quirks, candidate_cap=caps.candidates, anchor_cap=caps.anchors)
    plain = Hypothesis(base, quirks, caps.each_class, class_spacing=2 * maker.extent)
    surviving = list(_hypotheses(plain, maker, suppresses=bool(findings.tests)))
    if 0 < findings.kept_limit < min(max_det, caps.candidates or maker.anchors):
        surviving = _with_a_limit_for_each_class(probe, view, surviving, findings.kept_limit)
    surviving = _test(probe, view, [partial(maker.crowded, _objects(max_det))] * 3, surviving)
    surviving = _tell_apart(probe, view, surviving)
    # Nothing below has had a say in the choice, but for one among hypotheses that all still fit.
    surviving = _test(probe, view, list(_proof_scenes(probe, surviving[0], thresholds)), surviving)

    proven, fed = surviving[0], rules_fed(marked, surviving[0].rules)
    # A cap within the limit on detections is what sets their number, and no fault.
    is_a_rule = 0 < caps.candidates <= max_det
    faults = replace(proven.quirks, candidate_cap=0) if is_a_rule else proven.quirks
    rules, departures = proven.rules, list(_departures(faults, findings))
    if fed:
        proven = _prove_with_other_inputs(probe, view, proven, fed, thresholds)
        rules = proven.rules
    if not padded and max_det > 0.9 * len(maker.candidates(fullest)):
        most = maker.anchors * (maker.class_count if maker.multi_label else 1)
        rules = replace(rules, max_det=min(most, TOP_K_LIMIT))
        if most > TOP_K_LIMIT:
            departures.append(f"the export returns any number of detections, we {TOP_K_LIMIT}")
    elif "max_det" in fed:
        departures.append(f"{fed['max_det']} can ask for no more detections than max_det")
    if is_a_rule or caps.candidates > rules.max_candidates:
        rules = replace(rules, max_candidates=caps.candidates)
    return SourceNms(rules, proven, view, tuple(departures), max(len(findings.tests), 1), fed)


def prove_at_another_shape(probe: NmsProbe, source: SourceNms) -> None:
    """The rules must be the same there, although the quirks may scale with the image."""
    rules, known = source.proven.rules, source.proven.quirks
    probe.blank = with_rules(probe.blank, source.fed, rules)
    here = suspected_quirks(Trace(probe.span, probe.blank), probe.maker.columns.pixels_per_unit)
    quirks = replace(
        known,
        epsilon=known.epsilon and here.epsilon,
        class_offset=known.class_offset and here.class_offset,
    )
    probe.maker.lowest_score, probe.maker.multi_label = rules.score_threshold, rules.multi_label
    recipe = partial(probe.maker.crowded, _objects(rules.max_det))
    _test(
        probe, source.view, [recipe] * min(probe.batch, 2), [replace(source.proven, quirks=quirks)]
    )


def _prove_with_other_inputs(
    probe: NmsProbe,
    view: DetectionView,
    proven: Hypothesis,
    fed: Mapping[str, Element],
    thresholds: list[float],
) -> Hypothesis:
    if "score_threshold" in fed and any(thresholds[:-1]):
        raise UnrecognisedError("it has a fixed score threshold beside the one from an input")
    rules = replace(proven.rules, **{name: getattr(NmsRules, name) for name in fed})
    proven, probe.blank = replace(proven, rules=rules), with_rules(probe.blank, fed, rules)
    probe.maker.lowest_score = rules.score_threshold
    _test(probe, view, list(_proof_scenes(probe, proven, [rules.score_threshold])), [proven])
    return proven


def _trace(probe: NmsProbe) -> Trace:
    crowd = probe.maker.crowded(40)
    scores = np.append(crowd.scores, crowd.second_scores)
    factors = np.append(scores / np.tile(crowd.objectness, 2), crowd.objectness)
    known = scores if probe.maker.columns.objectness is None else np.append(scores, factors)
    return Trace(probe.span, probe.feeds([probe.maker.table(crowd)]), known)


def _caps(probe: NmsProbe, findings: Findings, max_det: int) -> Caps:
    caps, maker = read_caps(probe, findings.rankings), probe.maker
    if not findings.tests:  # Without suppression, only the best `max_det` matter.
        return Caps(*(cap * (cap < max_det) for cap in astuple(caps)))
    own = [test.attrs["max_candidates"] for test in findings.tests if test.op == NMS.name]
    most = min((caps.each_class or maker.anchors) * maker.class_count, NmsRules.max_candidates)
    active = [cap for cap in own if cap < most] + [caps.candidates] * bool(caps.candidates)
    return replace(caps, candidates=min(active, default=0))


def _objects(max_det: int) -> int:
    return min(max(max_det // 3, 1), 50)


def _hypotheses(base: Hypothesis, maker: SceneMaker, suppresses: bool) -> Iterator[Hypothesis]:
    """The plainest first, so that it wins where two do the same."""
    suspected = base.quirks
    if not suppresses:
        quirks = replace(suspected, epsilon=0, class_offset=0)
        yield replace(base, rules=replace(base.rules, suppression="none"), quirks=quirks)
        return
    # A shift much smaller than the image would not be a way to keep classes apart.
    separates = maker.class_count > 1 and abs(suspected.class_offset) > maker.extent / 4
    offset = suspected.class_offset if separates else 0.0
    epsilon = suspected.epsilon if suspected.epsilon > _NEGLIGIBLE_EPSILON else 0.0
    measures = dict.fromkeys([("iou", 0.0), ("probiou", epsilon), ("probiou", 0.0)])
    scopes = [False] if maker.class_count == 1 or offset else [False, True]
    for (overlap, epsilon), suppression, agnostic in itertools.product(
        measures, ("greedy", "fast"), scopes
    ):
        rules = replace(base.rules, overlap=overlap, suppression=suppression)
        yield replace(
            base,
            rules=replace(rules, class_agnostic=agnostic),
            quirks=replace(suspected, epsilon=epsilon, class_offset=offset),
        )


def _with_a_limit_for_each_class(
    probe: NmsProbe, view: DetectionView, hypotheses: list[Hypothesis], limit: int
) -> list[Hypothesis]:
    limited = [replace(one, rules=replace(one.rules, max_per_class=limit)) for one in hypotheses]
    return _test(probe, view, [partial(probe.maker.of_one_class, 2 * limit + 8)], limited)


def _tell_apart(
    probe: NmsProbe, view: DetectionView, hypotheses: list[Hypothesis]
) -> list[Hypothesis]:
    """Random scenes may fit several sets of rules, so each rival gets a scene made to decide."""
    while rivals := [one for one in hypotheses if _effect(one) != _effect(hypotheses[0])]:
        scene = _deciding_scene(probe.maker, hypotheses, rivals[0])
        hypotheses = _test(probe, view, [partial(scene.take, slice(None))], hypotheses)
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
    yield from [partial(maker.near_score, thresholds)] * min(probe.batch, 2)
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
    probe: NmsProbe, view: DetectionView, recipes: list[SceneRecipe], hypotheses: list[Hypothesis]
) -> list[Hypothesis]:
    """The hypotheses that predict the model's detections. A batch takes two scenes in turn."""
    step = min(probe.batch, 2)
    for first in range(0, len(recipes), step):
        trials = [Trial(probe.maker, one(), hypotheses) for one in recipes[first : first + step]]
        hypotheses = _predicting(probe, view, trials, hypotheses)
    return hypotheses


def _predicting(
    probe: NmsProbe, view: DetectionView, trials: list[Trial], hypotheses: list[Hypothesis]
) -> list[Hypothesis]:
    outputs = probe.outputs([trial.scene for trial in trials])
    observed = [view.read(outputs, image) for image in range(probe.batch)]
    misses = [
        sum(
            trials[image % len(trials)].disagreement(hypothesis, found, view.copied)
            for image, found in enumerate(observed)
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
            f"we follow the rules, unless given --max-candidates {quirks.candidate_cap}"
        )
    if quirks.anchor_cap:
        yield (
            f"the export silently drops all but its best {quirks.anchor_cap} anchors; "
            "we take as many candidates as the rules say"
        )
    if findings.inclusive:
        yield "the export counts a value that equals its threshold as above it; we do not"
