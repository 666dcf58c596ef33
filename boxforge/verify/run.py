"""Runs the original and the converted model over the images, a batch at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    open_engine: Callable[[], Any] | None = None,
    progress: Progress | None = None,
) -> Verdict:
    """`open_engine` gives a Polygraphy runner. If that fails, the other sides are still judged."""
    op, image_input = _the_op(converted), found.image
    _check_same_input(image_input, ImageInput.of(converted))
    rules = replace(found.rules, **recorded_overrides(converted))
    reference = Reference(original, found, rules)
    sides = cpu_sides(converted, op, image_input.name)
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
    # The original and the engine take `batch` images. A dynamic model must also keep two apart.
    group = 2 if image_input.is_dynamic(0) and ImageInput.of(converted).is_dynamic(0) else batch
    parts = [slice(first, first + batch) for first in range(0, group, batch)]
    with contextlib.ExitStack() as active:
        for side in (original_side, *sides):
            active.enter_context(side.runner)
        engine, engine_totals = None, SideTotals("TensorRT engine")
        if open_engine:
            verdict.sides.append(engine_totals)
            with _recorded_in(engine_totals):
                runner = active.enter_context(open_engine())
                engine = Side(runner, (image_input.name,), op.default_thresholds())

        for first in range(0, len(images), group):
            paths = images[first : first + group]
            pixels = [preprocess(path, *size) for path in paths]
            tensors = {image_input.name: np.stack(pixels + pixels[-1:] * (group - len(paths)))}
            originals = [_run(original_side, tensors, part) for part in parts]
            expected = [
                reference.expected(originals[image // batch], image % batch)
                for image in range(len(paths))
            ]
            for side, totals in zip(sides, verdict.sides, strict=False):
                outputs = _run(side, tensors, slice(None))
                for image, path in enumerate(paths):
                    _judge(outputs, image, path, expected[image], verdict, totals)
                tensors = outputs | tensors
            if engine and not engine_totals.error:
                with _recorded_in(engine_totals):
                    results = [engine.run(tensors, part) for part in parts]
                    for image, path in enumerate(paths):
                        where = results[image // batch], image % batch, path
                        _judge(*where, expected[image], verdict, engine_totals)
            verdict.images += len(paths)
            verdict.reference_detections += sum(len(one.detections) for one in expected)
            verdict.export_faults += sum(one.export_faults for one in expected)
            if progress:
                progress(verdict.images, len(images))
    return verdict


@contextlib.contextmanager
def _recorded_in(totals: SideTotals) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Polygraphy's and TensorRT's errors have no common base.
        totals.error = first_line(error)


def _run(side: Side, tensors: Mapping[str, np.ndarray], images: slice) -> dict[str, np.ndarray]:
    try:
        return side.run(tensors, images)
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
    if [one.op for one in found] != [DECODE_NMS]:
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
    del expected["thresholds"]
    return [
        f"the converted model has {name} = {op.values[name]}, where {value} is expected"
        for name, value in expected.items()
        if not (
            op.values[name] == value
            or (name.startswith(("angle", "cell")) and abs(op.values[name] - value) < 1e-5)
        )
    ]
