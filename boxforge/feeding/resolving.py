"""Settles every key of the preprocessing for one model, and remembers where each came from."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import onnx

from boxforge._util.spelling import suggestion
from boxforge.artifact.model import Record
from boxforge.errors import InputError
from boxforge.feeding.arithmetic import own_normalisation
from boxforge.feeding.request import PreprocessingLike, Request, Source
from boxforge.feeding.slots import Slots
from boxforge.graph.limits import check_image_input, check_values
from boxforge.models import (
    RECORD_KEY,
    ImageInput,
    ModelInterface,
    ModelOrInterface,
    copy_of,
    declared_shape,
    exported_size,
    fed_inputs,
    metadata,
    takes_size,
)
from boxforge.preprocessing import PIXEL_KEYS, Preprocessing

ASSUMED = "only assumed: the file does not say"
_SHAPE_KEYS = ("size", "layout", "dtype")
_INPUT = "inputs."
_Model = TypeVar("_Model", onnx.ModelProto, ModelInterface, ModelOrInterface)
#: The pixels go in as they are.
RAW_PIXELS = {"scale": 1.0, "mean": [0.0], "std": [1.0]}
DECLARED = "from the model's input"


@dataclass(frozen=True)
class Resolved:
    spec: Preprocessing
    #: None for a model that takes no image. Only the spec's `inputs` count then.
    image: ImageInput | None
    #: By key, and by "inputs.NAME" for each constant.
    origins: Mapping[str, str]
    #: The values for the inputs beside the image.
    other_inputs: Mapping[str, Sequence[float]]
    warnings: tuple[str, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.image or self.spec.inputs)

    def recorded_in(self, record: Record) -> Record:
        spec = None if self.is_empty else self.spec
        return replace(record, preprocessing=spec, preprocessing_origins=self.origins)

    def applied_to(self, model: _Model) -> _Model:
        """A copy that records the spec, so that every later stage sees its size and layout."""
        record = self.recorded_in(Record())
        if isinstance(model, ModelInterface):
            return replace(model, metadata={**model.metadata, RECORD_KEY: record.to_json()})
        record.write(copy := copy_of(model))
        return copy

    def describe_input(self, name: str) -> str:
        return f"{name} = {','.join(f'{value:g}' for value in self.other_inputs[name])}"

    def lines(self) -> list[str]:
        """The spec's parts, grouped by where they came from."""
        groups: dict[str, list[str]] = {}
        for key, part in self._parts():
            groups.setdefault(self.origins.get(key, ASSUMED), []).append(part)
        listed = [f"{', '.join(parts)} ({origin})" for origin, parts in groups.items()]
        return [*listed, *self.warnings]

    def _parts(self) -> Iterator[tuple[str, str]]:
        if image := self.image:
            spec, (_, channels, height, width) = self.spec, image.shape
            yield "size", f"{width}x{height}"
            yield "layout", str(spec.layout).upper()
            yield "dtype", image.dtype
            yield "resize", spec.resize.replace("-letterbox", " letterbox")
            if spec.resize != "stretch":
                yield "padding", f"padded with {spec.padding}"
            if channels == 3:
                yield "channel_order", spec.channel_order.upper()
            yield "scale", f"divided by {spec.scale:g}" if spec.scale != 1 else "0 to 255"
            for key in ("mean", "std"):
                yield key, f"{key} {'/'.join(f'{value:g}' for value in getattr(spec, key))}"
        yield from ((_INPUT + name, self.describe_input(name)) for name in self.other_inputs)


def resolve_preprocessing(
    model: ModelOrInterface, given: PreprocessingLike = None, record: Record | None = None
) -> Resolved:
    """Takes each key from `given`, else the record, else the file, else the default.

    `record` is that of a model converted from this one. By default it is the model's own.
    """
    asked = Request.of(given).sources
    chosen = [*asked, *_recorded(record or Record.of(model))]
    image = _image_input(model, _merged(asked)[0], _merged(chosen)[0])
    _check_limits(model, image)
    if image and image.dtype == "uint8":
        chosen = [
            _without(source, RAW_PIXELS) if source.is_inherited else source for source in chosen
        ]
    whole = next((index for index, source in enumerate(chosen) if source.is_whole), len(chosen))
    chosen[whole + 1 :] = [_without(source, PIXEL_KEYS) for source in chosen[whole + 1 :]]
    evidence = _inferred(model, image) if image else []
    presets = [source for source in chosen[whole : whole + 1] if source.is_preset]
    defaults = [Source(source.origin, Preprocessing().to_dict()) for source in presets]
    table, origins = _merged([*chosen, *evidence, *defaults])

    constants = {key.removeprefix(_INPUT): table[key] for key in table if key.startswith(_INPUT)}
    spec = Preprocessing(
        **{key: table[key] for key in PIXEL_KEYS if key in table}, inputs=constants
    )
    _check_constants(model, image, spec)
    if not image:
        origins = {key: origin for key, origin in origins.items() if key.startswith(_INPUT)}
        return Resolved(spec, None, origins, spec.inputs)
    layout = "nhwc" if image.channels_last else "nchw"
    spec = replace(spec, size=image.shape[2:], layout=layout, dtype=image.dtype)
    origins = dict.fromkeys((*PIXEL_KEYS, *_SHAPE_KEYS), ASSUMED) | origins
    origins |= dict.fromkeys(_declared_keys(image), DECLARED)
    others = {
        info.name: spec.inputs.get(info.name) or (image.shape[2:] if takes_size(info) else (1,))
        for info in fed_inputs(model)
        if info.name != image.name
    }
    return Resolved(spec, image, origins, others, _pixel_warnings(spec, image, evidence))


def _check_limits(model: ModelOrInterface, image: ImageInput | None) -> None:
    if image:
        check_image_input(image.name, image.shape[0], *image.shape[2:])
        check_values(f"input {image.name}", image.shape)
    for info in fed_inputs(model):
        check_values(f"input {info.name}", declared_shape(info))


def _recorded(record: Record) -> list[Source]:
    """What was only assumed at conversion is still called so."""
    table = _flat(record.preprocessing.to_dict()) if record.preprocessing else {}
    origins = record.preprocessing_origins
    return [
        Source(origins.get(key, "from the converted model"), {key: value}, is_inherited=True)
        for key, value in table.items()
    ]


def _flat(table: Mapping[str, Any]) -> dict[str, Any]:
    constants = {_INPUT + name: values for name, values in table.get("inputs", {}).items()}
    return {key: value for key, value in table.items() if key != "inputs"} | constants


def _merged(sources: Sequence[Source]) -> tuple[dict[str, Any], dict[str, str]]:
    table, origins = dict[str, Any](), dict[str, str]()
    for source in sources:
        for key, value in _flat(source.table).items():
            table.setdefault(key, value)
            origins.setdefault(key, source.origin)
    return table, origins


def _without(source: Source, keys: Collection[str]) -> Source:
    return replace(source, table={k: value for k, value in source.table.items() if k not in keys})


def _image_input(
    model: ModelOrInterface, asked: Mapping[str, Any], chosen: Mapping[str, Any]
) -> ImageInput | None:
    # A record that does not fit is another model's, which `verify` says in its own words.
    try:
        image = ImageInput.of(model, chosen.get("size"), chosen.get("layout"))
    except InputError:
        if not any(key in asked for key in _SHAPE_KEYS):
            return ImageInput.find(model)
        image = ImageInput.of(model, asked.get("size"), asked.get("layout"))
    if asked.get("dtype", image.dtype) != image.dtype:
        raise InputError(
            f"the dtype cannot be {asked['dtype']}: input {image.name} is {image.dtype}"
        )
    return image


def _check_constants(
    model: ModelOrInterface, image: ImageInput | None, spec: Preprocessing
) -> None:
    slots = Slots.of(model).by_name if spec.inputs else {}
    others = [name for name in slots if not image or name != image.name]
    for name, values in spec.inputs.items():
        if name not in others:
            advice = suggestion(name, others) if others else "it takes only the image"
            raise InputError(f"the model has no input {name!r} for a constant: {advice}")
        slots[name].constant(values)


def _pixel_warnings(
    spec: Preprocessing, image: ImageInput, evidence: Sequence[Source]
) -> tuple[str, ...]:
    """Raises for a spec that the input cannot take at all."""
    if image.shape[1] == 1 and max(len(spec.mean), len(spec.std)) > 1:
        raise InputError("the model takes grey images, so mean and std must be single numbers")
    if (spec.scale, set(spec.mean), set(spec.std)) == (1, {0}, {1}):
        return ()
    advice = "--scale 1 --mean 0 --std 1"
    if image.dtype == "uint8":
        raise InputError(f"input {image.name} is uint8, so it takes the pixels unscaled: {advice}")
    return tuple(
        f"warning: the pixels may be normalised twice, {source.origin}. To avoid it, give {advice}"
        for source in evidence
        if source.table == RAW_PIXELS
    )


def _inferred(model: ModelOrInterface, image: ImageInput) -> list[Source]:
    """What the file itself tells, the strongest evidence first."""
    sources = []
    if image.dtype == "uint8":
        sources.append(Source("as the input is uint8", RAW_PIXELS))
    elif isinstance(model, onnx.ModelProto) and (steps := own_normalisation(model, image.name)):
        sources.append(Source(f"as the graph itself {steps}", RAW_PIXELS))
    entries = metadata(model)
    maker = (entries.get("author", "") + entries.get("description", "")).lower()
    # Its classifiers and RT-DETR do not letterbox.
    if "ultralytics" in maker and "detr" not in maker and entries.get("task") != "classify":
        sources.append(Source("from Ultralytics' metadata", Preprocessing().to_dict()))
    if size := exported_size(model):
        sources.append(Source("from the metadata entry imgsz", {"size": size}))
    return sources


def _declared_keys(image: ImageInput) -> list[str]:
    """The keys that the input's own shape and type settle."""
    other_end = image.declared[2 if image.channels_last else 3]
    could_be_channels = other_end in (1, 3) or not isinstance(other_end, int)
    is_layout_clear = not could_be_channels or (not image.is_dynamic(1) and other_end not in (1, 3))
    is_size_fixed = not (image.is_dynamic(2) or image.is_dynamic(3))
    settled = {"size": is_size_fixed, "layout": is_layout_clear, "dtype": True}
    return [key for key, is_settled in settled.items() if is_settled]
