"""Runs the passes in two stages, so that a command can refuse bad input ahead of a calibration."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import onnx

from boxforge.artifact.model import Record, is_converted
from boxforge.calib.samples import SampleSets
from boxforge.errors import BoxforgeError, InputError, reason_of
from boxforge.feeding import resolve_preprocessing
from boxforge.graph_rewrite.detector.heads.spec import Spec
from boxforge.graph_rewrite.prepared import Prepared, find_detector
from boxforge.models import copy_of
from boxforge.ops.user_nodes import mark_converted
from boxforge.rewriting.dumping import check_dump, dump
from boxforge.rewriting.options import RewriteOptions
from boxforge.rewriting.passes import CLEANING, NORMALISING, PASSES, Draft, Pass
from boxforge.rewriting.result import Rewrite

_log = logging.getLogger(__name__)


def prepare(model: onnx.ModelProto, spec: Spec | None = None, dequantise: bool = False) -> Prepared:
    """Only the normalising passes."""
    options = RewriteOptions(head_spec=spec)
    draft = Draft(model=model, original=model, options=options, dequantises=dequantise)
    return _normalised(draft)[1]


def recognise_model(
    source: Path, original: onnx.ModelProto, options: RewriteOptions, dequantise: bool = False
) -> Draft:
    """`original` was read from `source`. The result's `found` says what detector it is."""
    check_dump(options)
    preprocessing = resolve_preprocessing(original, options.preprocessing)
    original = preprocessing.applied_to(original)
    draft = Draft(
        model=original,
        original=original,
        options=options,
        source=source,
        preprocessing=preprocessing,
        dequantises=dequantise or options.precision == "int8",
    )
    draft, prepared = _normalised(draft)
    found, because = find_detector(prepared)
    return replace(draft, prepared=prepared, found=found, unrecognised_because=because)


def finish_model(draft: Draft, data: SampleSets | None = None) -> Rewrite:
    """The other passes, for what `recognise_model` returned."""
    draft = _run(PASSES[len(NORMALISING) :], replace(draft, data=data or SampleSets()))
    model, options, plan = draft.model, draft.options, draft.plan
    if draft.prepared and model is draft.prepared.model:  # That must not get our record.
        model = copy_of(model)
    assert draft.prepared and draft.preprocessing and draft.overlaps
    overrides = options.overrides | {limit.rule: limit.value for limit in draft.raised_limits}
    search = plan.calibration and plan.calibration.search  # It tells a budget that is off.
    record = Record(
        overrides=overrides,
        head_spec=options.head_spec,
        dequantised=draft.prepared.dequantised,
        keep_outputs=options.interface.keep_outputs,
        max_drop=search.max_drop if search and plan.max_drop is None else plan.max_drop,
        box_units=draft.found.input_pixel if draft.found else None,
        raised_limits=tuple(limit.rule for limit in draft.raised_limits),
        failures=tuple(plan.failures or (plan.calibration.failures if plan.calibration else ())),
    )
    draft.preprocessing.recorded_in(record).write(model)
    mark_converted(model)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise BoxforgeError(f"the rewritten model is not valid ONNX: {reason_of(error)}") from None
    return Rewrite(
        source=draft.source,
        model=model,
        prepared=draft.prepared,
        found=draft.found,
        unrecognised_because=draft.unrecognised_because,
        rules=draft.rules,
        overrides=overrides,
        raised_limits=draft.raised_limits,
        precision=options.precision,
        plan=plan,
        passes=draft.changed_by,
        tail_nodes=draft.tail_nodes,
        overlaps=draft.overlaps,
        user_rules=draft.user_rules,
        backbone_notes=_notes(draft, CLEANING),
        backbone_misses=_notes(draft, CLEANING, changed=False),
        preprocessing=draft.preprocessing,
    )


def _normalised(draft: Draft) -> tuple[Draft, Prepared]:
    if is_converted(draft.model):
        raise InputError("this model is already converted: give the original")
    draft = _run(NORMALISING, draft)
    passes = tuple(name for name in draft.changed_by if name in draft.notes)
    return draft, Prepared(draft.model, draft.described, passes, _notes(draft, NORMALISING))


def _run(passes: Iterable[Pass], draft: Draft) -> Draft:
    for step in passes:
        before, draft = draft.model, step.run(draft) if step.applies(draft) else draft
        if draft.model is not before:
            draft = replace(draft, changed_by=(*draft.changed_by, step.name))
            _log.debug("after %s: %d nodes", step.name, len(draft.model.graph.node))
            dump(draft)
    return draft


def _notes(draft: Draft, passes: Iterable[Pass], changed: bool = True) -> tuple[str, ...]:
    """Of those that changed the model, or else of those that did not."""
    names = [step.name for step in passes if (step.name in draft.changed_by) == changed]
    return tuple(note for name in names for note in draft.notes.get(name, ()))
