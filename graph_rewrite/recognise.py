"""Recognition from start to end: cut, fit, prove."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx

from boxforge.errors import InputError
from boxforge.graph_rewrite.accounting import check_known
from boxforge.graph_rewrite.fit_head import Head, fit_head
from boxforge.graph_rewrite.fit_nms import SourceNms, fit_nms, prove_at_another_shape
from boxforge.graph_rewrite.nms_probe import NmsProbe
from boxforge.graph_rewrite.node_kinds import UnrecognisedError
from boxforge.graph_rewrite.prove_decode import prove_decode
from boxforge.graph_rewrite.tail import Arrays, Tail
from boxforge.graph_rewrite.views import DecodedView
from boxforge.models import ImageInput, metadata, open_session
from boxforge.ops import DOMAIN
from boxforge.ops.decode_nms import to_attributes
from boxforge.rules import NmsRules

#: Every head in use divides this, so sizes that differ by it are all valid.
_SIZE_STEP = 64


@dataclass(frozen=True)
class Recognition:
    image: ImageInput
    head: Head
    #: The head maps' shapes at `image.shape`.
    map_shapes: tuple[tuple[int, ...], ...]
    decoded: DecodedView
    #: The model's own NMS, if it has one.
    source_nms: SourceNms | None
    rules: NmsRules
    rules_origin: str
    #: Where the replacement deliberately differs from the export.
    departures: tuple[str, ...]
    tail_nodes: int


def recognise(model: onnx.ModelProto) -> Recognition:
    """Raises InputError, naming the nearest miss, unless the whole tail is accounted for."""
    if any(node.domain == DOMAIN for node in model.graph.node):
        raise InputError("this model is already converted: give the original")
    open_session(model)  # A broken graph is best explained by onnxruntime.
    image = ImageInput.of(model)
    tail = Tail(model)
    blank = tail.blank_run(image.shape)
    _check_is_a_detector(tail, blank, image)
    tail.check_isolated()
    check_known(tail)

    rng = np.random.default_rng(0)
    head = fit_head(tail, blank, rng)
    decoded = prove_decode(tail, blank, head, rng)
    try:
        to_attributes(head.coding, NmsRules())
    except InputError as error:
        raise UnrecognisedError(f"its head is out of the op's range: {error}") from None

    # An export may have unrolled a dynamic batch. It then pads its decoded tensors to that size.
    rows_in_use = sum(meaning is not None for meaning in decoded.meanings)
    unrolled = len(decoded.meanings) // rows_in_use * image.shape[0]
    batch = image.shape[0] if not image.is_dynamic(0) else unrolled if tail.selecting else 2
    source_nms, departures = None, list[str]()
    if tail.selecting:
        full = blank if batch == image.shape[0] else tail.blank_run((batch, *image.shape[1:]))
        source_nms = fit_nms(tail, NmsProbe(tail, full, head, rng))
        departures += source_nms.departures
        if image.is_dynamic(0) and not _serves(batch + 1, tail, image, head, source_nms, rng):
            departures.append(
                f"the export finds nothing beyond image {batch} of a batch; we serve every image"
            )
    for shape in _other_shapes(image, batch):
        other = tail.blank_run(shape)
        prove_decode(tail, other, head, rng)
        if source_nms:
            prove_at_another_shape(tail, NmsProbe(tail, other, head, rng), source_nms)

    rules, origin = (source_nms.rules, "the graph") if source_nms else _default_rules(model, head)
    shapes = tuple(blank[name].shape for name in head.maps)
    return Recognition(
        image, head, shapes, decoded, source_nms, rules, origin, tuple(departures),
        len(tail.all_nodes),
    )  # fmt: skip


def _check_is_a_detector(tail: Tail, blank: Arrays, image: ImageInput) -> None:
    if any(not isinstance(blank[name], np.ndarray) for name in blank):
        raise UnrecognisedError("its outputs are not tensors")
    maps = [blank[name] for name in tail.head_maps]
    if maps and all(one.size == image.shape[0] * max(one.shape[1:], default=1) for one in maps):
        raise InputError(
            "this looks like an image classifier, not a detector: its last layer gives one vector "
            f"{list(maps[0].shape)} for each image, and no boxes"
        )
    if any(blank[name].dtype != np.float32 for name in tail.sources):
        raise UnrecognisedError("its head is not float32: export it without FP16 or INT8")


def _serves(
    batch: int, tail: Tail, image: ImageInput, head: Head, nms: SourceNms, rng: np.random.Generator
) -> bool:
    try:
        blank = tail.blank_run((batch, *image.shape[1:]))
        prove_at_another_shape(tail, NmsProbe(tail, blank, head, rng), nms)
    except (InputError, IndexError):
        return False
    return True


def _other_shapes(image: ImageInput, batch: int) -> list[tuple[int, ...]]:
    """Where a dynamic model must behave the same: a smaller and a larger size, neither square."""
    _, channels, height, width = image.shape

    def changed(axis: int, size: int, steps: int) -> int:
        moved = size + steps * _SIZE_STEP
        return moved if image.is_dynamic(axis) and moved > _SIZE_STEP else size

    shapes = [
        (batch, channels, changed(2, height, down), changed(3, width, across))
        for down, across in [(-2, -1), (2, 1)]
    ]
    return [shape for shape in dict.fromkeys(shapes) if shape != image.shape]


def _default_rules(model: onnx.ModelProto, head: Head) -> tuple[NmsRules, str]:
    entries = metadata(model)
    if "ultralytics" not in (entries.get("author", "") + entries.get("description", "")).lower():
        return NmsRules(), "boxforge's defaults"
    rules = NmsRules(overlap="probiou", suppression="fast") if head.coding.rotated else NmsRules()
    return rules, "Ultralytics' predict()"
