"""Opens any two files as the sides of a run, where they are not an original and its conversion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from boxforge.artifact.model import Record, default_thresholds, is_converted, op_nodes
from boxforge.engine.stored import StoredEngine, is_engine
from boxforge.errors import InputError
from boxforge.feeding import (
    PreprocessingLike,
    Request,
    Resolved,
    checked_samples,
    resolve_preprocessing,
)
from boxforge.files.writing import StrPath
from boxforge.graph_rewrite import Prepared, Recognition, prepare, recognise
from boxforge.graph_rewrite.detector.heads.spec import Spec
from boxforge.models import ImageInput, read_model
from boxforge.ops.nms_common import THRESHOLD_INPUTS
from boxforge.verify.feeding import Feeder, ImageFeeder, SavedFeeder, feeder_for, keys_of
from boxforge.verify.interface import check_same_input
from boxforge.verify.second_original import SecondOriginal
from boxforge.verify.settings import Settings
from boxforge.verify.sides import (
    ConvertedSource,
    EngineSource,
    OriginalSource,
    SavedSource,
    Source,
    is_results,
)
from boxforge.verify.sides.converted import Units

_NEEDS_TENSORS = "without its original, a model that takes no image needs tensor files"


@dataclass(frozen=True)
class Given:
    """A file that was named as a side."""

    path: Path
    #: For an engine or saved results, perhaps only the inputs and the metadata.
    model: onnx.ModelProto
    engine: StoredEngine | None = None
    saved: SavedSource | None = None

    @classmethod
    def at(cls, path: Path) -> Given:
        if is_results(path):
            saved = SavedSource(path)
            return cls(path, saved.facts.interface, saved=saved)
        if is_engine(path):
            engine = StoredEngine.at(path)
            engine.check_runs_here()
            return cls(path, engine.model, engine)
        return cls(path, read_model(path))

    @property
    def is_model(self) -> bool:
        return not (self.engine or self.saved)

    @property
    def is_original(self) -> bool:
        return self.is_model and not is_converted(self.model)


@dataclass(frozen=True)
class Pairing:
    sources: list[Source]
    feeder: Feeder
    resolved: Resolved
    record: Record
    #: What the sides disagree on before any image is run.
    clashes: list[str]
    #: Where one side is an original.
    prepared: Prepared | None
    found: Recognition | None


def paired(
    given: Sequence[Given],
    images: StrPath | None,
    preprocessing: PreprocessingLike,
    head: Spec | None,
    settings: Settings,
) -> Pairing:
    """An original, if there is one, must be the first."""
    live = [one for one in given if not one.saved]
    made = [one for one in (*reversed(live), *given) if not one.is_original]
    record = Record.of(made[0].model) if made else Record(head_spec=head)
    units = next(filter(None, (Record.of(one.model).box_units for one in made)), None)
    record = replace(record, box_units=units)
    if head and not made:
        preprocessing = Request.of(preprocessing).over(head.preprocessing, "the head spec")
    fed_model = _without_thresholds((live or given)[0].model)
    resolved = resolve_preprocessing(fed_model, preprocessing, record)
    fed_model = resolved.applied_to(fed_model)
    for other in given:
        check_same_input(ImageInput.find(fed_model), other.model, any_batch=bool(other.saved))
    if live and not (given[0].is_original or images or ImageInput.find(fed_model)):
        raise InputError(_NEEDS_TENSORS)
    samples = checked_samples(fed_model, images) if live or images is not None else []

    prepared, found, sources = None, None, list[Source]()
    if given[0].is_original:
        prepared = prepare(fed_model, head or record.head_spec, record.dequantised)
        found = recognise(prepared.model, prepared.described)
        record = replace(record, box_units=found.input_pixel)
        rules, second = replace(found.rules, **record.overrides), None
        if len(given) > 1 and given[1].is_original:
            second = SecondOriginal(resolved.applied_to(given[1].model), fed_model, found)
            if second.own_rules and not found.source_nms:  # A raw model has none of its own.
                rules = second.own_rules
        space = given[-1].saved.facts.anchor_space if given[-1].saved else None
        name = given[0].path.name
        first = OriginalSource(prepared.model, found, rules, file=name, anchor_space=space)
        sources += [first, second.source(first, given[1].path.name)] if second else [first]
    for one in given[len(sources) :]:
        sources.append(_source(one, sources, found, settings, units))
    _keep_to_shapes_of_both(sources, fed_model)

    feeder: Feeder
    if found and prepared:
        feeder = feeder_for(prepared.model, found, sources[0].facts.rules, samples, resolved.spec)
    elif samples:
        feeder = ImageFeeder(fed_model, samples, resolved.spec)
    elif given[-1].saved and not live:
        saved = given[-1].saved
        feeder = SavedFeeder(
            [n.name for n in saved.images], [n.key for n in saved.images], saved.fed
        )
    else:
        raise InputError(_NEEDS_TENSORS)
    for one in given:
        if one.saved:
            one.saved.check_holds(feeder.names, keys_of(feeder, range(len(feeder.names))))
    clashes = _other_rules(sources) + _other_feeding(given, resolved, preprocessing)
    return Pairing(sources, feeder, resolved, record, clashes, prepared, found)


def _source(
    given: Given,
    earlier: Sequence[Source],
    found: Recognition | None,
    settings: Settings,
    units: Units,
) -> Source:
    name = given.path.name
    if given.saved:
        return given.saved
    if engine := given.engine:
        if not engine.rules:
            raise InputError(f"{name} gives no detections: compare it with its original")
        facts = engine.rules, engine.precision, found, name, units, engine.profile
        return EngineSource(engine.runner, engine.model, *facts)
    runner = "native" if settings.runner == "both" and not earlier else settings.runner
    return ConvertedSource(given.model, found, file=name, runner=runner, units=units)


def _keep_to_shapes_of_both(sources: Sequence[Source], fed_model: onnx.ModelProto) -> None:
    """One side may be dynamic where the other is fixed."""
    fed = ImageInput.find(fed_model)
    for source in sources:
        if not (fed and source.is_live and (own := ImageInput.find(source.facts.interface))):
            continue
        if not fed.is_dynamic(0):
            source.batch = source.batch or fed.shape[0]
        if any(fed.is_dynamic(axis) and not own.is_dynamic(axis) for axis in (2, 3)):
            source.is_resizable = False


def _without_thresholds(model: onnx.ModelProto) -> onnx.ModelProto:
    """Each side feeds its own."""
    if not op_nodes(model) and model.graph.node:
        return model
    ours = default_thresholds(model) if model.graph.node else [one.name for one in THRESHOLD_INPUTS]
    weights = {one.name for one in model.graph.initializer}
    interface = onnx.ModelProto(metadata_props=model.metadata_props)
    interface.graph.input.extend(n for n in model.graph.input if n.name not in {*ours, *weights})
    return interface


def _other_rules(sources: Sequence[Source]) -> list[str]:
    theirs, ours = (asdict(one.facts.rules) for one in (sources[0], sources[-1]))
    del theirs["max_candidates"]  # Any cap is right as long as it loses nothing.
    return [
        f"{sources[-1].facts.file} has {name} = {ours[name]}, where {due} is expected"
        for name, due in theirs.items()
        if (
            np.float32(due) != np.float32(ours[name])
            if isinstance(due, float)
            else due != ours[name]
        )
    ]


def _other_feeding(
    given: Sequence[Given], resolved: Resolved, asked: PreprocessingLike
) -> list[str]:
    """A model's own preprocessing yields to the flags, but saved results cannot."""
    clashes, now = [], resolved.spec.to_dict()
    for one in given:
        if not (spec := None if one.is_original else Record.of(one.model).preprocessing):
            continue
        if not one.saved:
            spec = resolve_preprocessing(_without_thresholds(one.model), asked).spec
        changed = [
            f"{key} = {value}, not {now.get(key)}"
            for key, value in spec.to_dict().items()
            if value != now.get(key)
        ]
        if changed:
            verb = "was saved" if one.saved else "is meant to be fed"
            clashes.append(f"{one.path.name} {verb} with {'; '.join(changed)}")
    return clashes
