"""The passes from an exported model to a converted one, in their order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from boxforge.artifact.model import Record, checked_overrides, default_thresholds, op_nodes
from boxforge.calib.batches import Batches, Feeds
from boxforge.calib.default_limits import RaisedLimit, default_limits, raised_limits
from boxforge.calib.int8.own_quantisers import float_biases
from boxforge.calib.int8.quantising import INT8_OPSET
from boxforge.calib.options import PRECISIONS, Data, Options
from boxforge.calib.precision import set_precision
from boxforge.commands.dumping import Dump, saver
from boxforge.errors import BoxforgeError, InputError, reason_of
from boxforge.feeding import (
    PreprocessingLike,
    Request,
    Sample,
    checked_samples,
    resolve_preprocessing,
    sample_files,
)
from boxforge.feeding.input_files import settings_files
from boxforge.files.writing import StrPath
from boxforge.graph_rewrite import Interface, Recognition, prepare, replace_tail
from boxforge.graph_rewrite.backbone import cascade_pools, fold_branches
from boxforge.graph_rewrite.detector.heads.spec import Spec, load_head_spec
from boxforge.graph_rewrite.detector.tail import count_tail_nodes
from boxforge.graph_rewrite.overlaps import find_overlaps, replace_overlaps
from boxforge.graph_rewrite.prepare import AfterPass, find_detector
from boxforge.graph_rewrite.unrecognised import UnrecognisedError
from boxforge.graph_rewrite.user_rules import RuleReport, apply_rules
from boxforge.models import copy_of, fed_inputs, model_files
from boxforge.ops.nodes import MIN_IR_VERSION, with_min_opset
from boxforge.ops.registry import user_ops
from boxforge.ops.user_nodes import adopted, mark_converted, user_nodes
from boxforge.preprocessing import Preprocessing
from boxforge.results import Rewrite
from boxforge.rules import NmsRules

__all__ = ["PRECISIONS", "Choices", "files_read", "rewrite_model", "samples_if_given"]


@dataclass(frozen=True)
class Choices:
    precision: str = "fp32"
    overrides: dict[str, Any] = field(default_factory=dict)
    head_spec: Spec | None = None
    preprocessing: PreprocessingLike = None
    interface: Interface = field(default_factory=Interface)
    dump: Dump | None = None
    lowering: Options = field(default_factory=Options)
    #: Those that these choices were read from, and the user's ops.
    files: tuple[Path, ...] = ()
    #: Whether a limit that is only our default rises to hold the images.
    raises_limits: bool = False

    @classmethod
    def checked(
        cls,
        precision: str,
        rules: dict[str, Any],
        head: StrPath | None,
        preprocessing: PreprocessingLike,
        interface: Interface,
        dump: StrPath | None,
        force: bool = False,
        **lowering: Any,
    ) -> Choices:
        """`lowering` is for `Options.checked`."""
        options = Options.checked(precision, **lowering)
        overrides, spec = checked_overrides(rules), load_head_spec(str(head)) if head else None
        usual = spec.preprocessing if spec else None
        return cls(
            precision,
            overrides,
            spec,
            Request.of(preprocessing).over(usual, head or ""),
            interface._replace(fixed_rules=tuple(overrides)),
            Dump.checked(Path(dump), force) if dump else None,
            options,
            tuple(settings_files(head, preprocessing)),
        )


def rewrite_model(
    source: Path,
    original: onnx.ModelProto,
    choices: Choices,
    dequantise: bool = False,
    data: Data | None = None,
    after_recognition: Callable[[Recognition | None], object] | None = None,
) -> Rewrite:
    """`after_recognition` can refuse bad input ahead of a long calibration."""
    data, dequantise = data or Data(), dequantise or choices.precision == "int8"
    save = saver(choices.dump, itertools.chain(choices.files, model_files(source)))
    resolved = resolve_preprocessing(original, choices.preprocessing)
    original = resolved.applied_to(original)
    prepared = prepare(original, choices.head_spec, dequantise, save)
    found, unrecognised_because = find_detector(prepared)
    if after_recognition:
        after_recognition(found)
    source_model = prepared.model
    if choices.precision == "int8":
        source_model = with_min_opset(source_model, INT8_OPSET)
    raised: tuple[RaisedLimit, ...] = ()
    overrides = dict(choices.overrides)
    if found:
        rules = replace(found.rules, **choices.overrides)
        model = replace_tail(source_model, found, rules, choices.interface)
        free = default_limits(found, choices.overrides) if choices.raises_limits else []
        if free and data.images:
            batches = _batches(original, resolved.spec, model, found, rules, data)
            raised = raised_limits(model, found, rules, free, batches.of(data.images))
        if raised:
            overrides |= {limit.rule: limit.value for limit in raised}
            rules = replace(rules, **overrides)
            model = replace_tail(source_model, found, rules, choices.interface)
        save("replace_tail", model)
    else:
        _check_needs_no_detector(choices, unrecognised_because)
        rules, model = None, _without_weights_as_inputs(source_model)

    overlaps = find_overlaps(model)
    if overlaps.found:
        model = replace_overlaps(model, overlaps.found)
        save("replace_overlaps", model)
    left_out = found.other_outputs if found else ()
    tail_nodes = count_tail_nodes(original, left_out), count_tail_nodes(model, left_out)

    model, fused = _with_user_ops(model, unrecognised_because, save)

    notes, untouched = list[str](), list[str]()
    for_tensorrt = [float_biases] * (dequantise or choices.precision != "fp32")
    for step in (fold_branches, cascade_pools, *for_tensorrt):
        cleaned, said = step(model)
        if cleaned is not model:
            save(step.__name__, cleaned)
        (untouched if cleaned is model else notes).extend(said)
        model = cleaned
    batches = _batches(original, resolved.spec, model, found, rules, data)
    model, plan = set_precision(model, choices.precision, choices.lowering, batches, data)
    if choices.precision != "fp32":
        save(f"to_{choices.precision}", model)

    search = plan.calibration and plan.calibration.search  # It tells a budget that is off.
    record = Record(
        overrides,
        choices.head_spec,
        dequantised=prepared.dequantised,
        keep_outputs=choices.interface.keep_outputs,
        max_drop=search.max_drop if search and plan.max_drop is None else plan.max_drop,
        box_units=found.input_pixel if found else None,
        raised_limits=tuple(limit.rule for limit in raised),
        failures=tuple(plan.failures or (plan.calibration.failures if plan.calibration else ())),
    )
    resolved.recorded_in(record).write(model)
    mark_converted(model)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise BoxforgeError(f"the rewritten model is not valid ONNX: {reason_of(error)}") from None
    return Rewrite(
        source, model, prepared, found, rules, overrides, choices.precision, plan.pinned,
        tail_nodes, overlaps, tuple(notes), tuple(untouched), unrecognised_because, resolved, plan,
        fused, raised,
    )  # fmt: skip


def _batches(
    original: onnx.ModelProto,
    spec: Preprocessing,
    model: onnx.ModelProto,
    found: Recognition | None,
    rules: NmsRules | None,
    data: Data,
) -> Batches:
    """Feeds for the rewritten `model`."""
    thresholds = default_thresholds(model)

    def completed(feeds: Feeds) -> Feeds:
        return thresholds | (found.with_rules(feeds, rules) if found and rules else feeds)

    return Batches(original, spec, completed, data.progress)


def _without_weights_as_inputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """Old exporters list them, and one that a later pass drops would have to be fed."""
    result = copy_of(model)
    del result.graph.input[:]
    result.graph.input.extend(fed_inputs(model))
    result.ir_version = max(model.ir_version, MIN_IR_VERSION)
    return result


def _with_user_ops(
    model: onnx.ModelProto, unrecognised_because: str | None, save: AfterPass
) -> tuple[onnx.ModelProto, RuleReport]:
    # Cutting the tail off may have dropped the types of an op's outputs.
    model, report = apply_rules(adopted(model), user_ops())
    if report.replaced:
        save("user_rules", model)
    if unrecognised_because and not (op_nodes(model) or user_nodes(model)):
        reasons = [*report.wrong_lines(), *report.left_lines(), unrecognised_because]
        raise UnrecognisedError("\n".join(["no rule replaces anything", *reasons]))
    return model, report


def samples_if_given(model: onnx.ModelProto, place: StrPath | None) -> list[Sample] | None:
    return None if place is None else checked_samples(model, place)


def files_read(model: Path, calibration: StrPath | None, *places: StrPath | None) -> Iterator[Path]:
    yield from model_files(model)
    yield from [Path(calibration)] if calibration else []
    for place in filter(None, places):
        yield from sample_files(Path(place))


def _check_needs_no_detector(choices: Choices, unrecognised_because: str | None) -> None:
    interface = choices.interface
    asked = [*choices.overrides, *(n for n in interface._fields[:2] if getattr(interface, n))]
    if asked:
        raise InputError(f"{asked[0]} cannot be applied: {unrecognised_because}")
