"""Runs the original and the converted model over the images, a batch at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxforge.calib import uses_fp16
from boxforge.converted import OpNode, op_nodes, recorded_overrides
from boxforge.detections import Detections
from boxforge.errors import BoxforgeError, InputError, first_line
from boxforge.files import StrPath
from boxforge.graph_rewrite import Recognition, recognise
from boxforge.images import describe_preprocessing, find_images, preprocess
from boxforge.models import ImageInput, read_model
from boxforge.ops import DECODE_NMS
from boxforge.ops.decode_nms import to_attributes
from boxforge.rules import NmsRules
from boxforge.verify.compare import Comparison, Difference, compare
from boxforge.verify.invariants import broken_invariant
from boxforge.verify.reference import Expected, Reference
from boxforge.verify.runners import Side, cpu_sides
from boxforge.verify.tolerance import TOLERANCES
from boxforge.verify.verdict import SideTotals, Verdict

#: Called with the number of images done, and their total.
Progress = Callable[[int, int], None]


def verify(
    original: StrPath, converted: StrPath, images: StrPath, *, progress: Progress | None = None
) -> Verdict:
    """Compares two model files on the images in a folder."""
    source, result = read_model(Path(original)), read_model(Path(converted))
    _the_op(result)
    paths = find_images(Path(images))
    return verify_models(source, recognise(source), result, paths, progress=progress)


def verify_models(
    original: onnx.ModelProto,
    found: Recognition,
    converted: onnx.ModelProto,
    images: Sequence[Path],
    *,
    engine_runner: Any = None,
    progress: Progress | None = None,
) -> Verdict:
    op, image_input = _the_op(converted), found.image
    _check_same_input(image_input, ImageInput.of(converted))
    rules = replace(found.rules, **recorded_overrides(converted))
    reference = Reference(original, found, rules)
    sides = cpu_sides(converted, op, image_input.name)
    if engine_runner is not None:
        sides.append(Side(engine_runner, (image_input.name,)))
    batch, *size = image_input.shape
    verdict = Verdict(
        precision="fp16" if uses_fp16(converted) else "fp32",
        rules=rules,
        reference=reference.description,
        preprocessing=describe_preprocessing(*size),
        sides=[SideTotals(side.name) for side in sides],
        wrong_attributes=_wrong_attributes(op, found, rules),
    )

    original_side = Side(reference.runner, (image_input.name,))
    with contextlib.ExitStack() as active:
        for side in (original_side, *sides):
            active.enter_context(side.runner)
        for first in range(0, len(images), batch):
            paths = images[first : first + batch]
            pixels = [preprocess(path, *size) for path in paths]
            tensors = {image_input.name: np.stack(pixels + pixels[-1:] * (batch - len(paths)))}
            originals = _run(original_side, tensors)
            expected = [reference.expected(originals, image) for image in range(len(paths))]
            for side, totals in zip(sides, verdict.sides, strict=True):
                outputs = _run(side, tensors)
                for image, path in enumerate(paths):
                    _judge(outputs, image, path, expected[image], verdict, totals)
                tensors = outputs | tensors
            verdict.images += len(paths)
            verdict.reference_detections += sum(len(one.detections) for one in expected)
            verdict.export_faults += sum(one.export_faults for one in expected)
            if progress:
                progress(verdict.images, len(images))
    return verdict


def _run(side: Side, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    try:
        return side.run(tensors)
    except Exception as error:  # The runtimes' errors have no common base.
        raise BoxforgeError(f"the {side.name} failed to run: {first_line(error)}") from None


def _judge(
    outputs: Mapping[str, np.ndarray],
    image: int,
    path: Path,
    expected: Expected,
    verdict: Verdict,
    totals: SideTotals,
) -> None:
    found, tolerance = Detections.from_outputs(outputs, image), TOLERANCES[verdict.precision]
    if broken := broken_invariant(outputs, image, expected.decoded.boxes.shape[1]):
        comparison = Comparison([], [Difference("invalid", broken)])
    else:
        comparison = compare(expected.detections, found, expected.decoded, verdict.rules, tolerance)
    totals.add(path.name, len(found), comparison, tolerance)
    if "num_overflow" in outputs:
        totals.overflowed_images += bool(outputs["num_overflow"][image, 0])


def _the_op(converted: onnx.ModelProto) -> OpNode:
    found = op_nodes(converted)
    names = {output.name for output in converted.graph.output}
    if len(found) != 1:
        raise InputError("the second model was not converted by boxforge: give the original first")
    if absent := [one.name for one in DECODE_NMS.outputs[:4] if one.name not in names]:
        raise InputError(f"the converted model has no output {absent[0]}")
    return found[0]


def _check_same_input(original: ImageInput, converted: ImageInput) -> None:
    sizes = zip(converted.declared, original.shape, strict=True)
    clash = any(isinstance(declared, int) and declared != size for declared, size in sizes)
    if original.name != converted.name or clash:
        raise InputError(
            f"the models take different inputs: {original.name} {list(original.declared)} and "
            f"{converted.name} {list(converted.declared)}"
        )


def _wrong_attributes(op: OpNode, found: Recognition, rules: NmsRules) -> list[str]:
    """These fail the check even where the images happen not to show them."""
    expected = to_attributes(found.head.coding, rules)
    del expected["max_candidates"]  # Any cap is right as long as it loses nothing.
    return [
        f"the converted model has {name} = {op.values[name]}, where {value} is expected"
        for name, value in expected.items()
        if not (
            op.values[name] == value
            or (name.startswith(("angle", "cell")) and abs(op.values[name] - value) < 1e-5)
        )
    ]
