"""Makes a calibration from images, or checks a stored one, and keeps the judging images apart."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx

from boxforge.calib.batches import Batch, Batches
from boxforge.calib.detecting import USUAL_THRESHOLD, Tail, nms_op_of
from boxforge.calib.fp16.constants import LARGEST_HALF
from boxforge.calib.int8.cache import Calibration, model_key
from boxforge.calib.int8.histogram import METHODS, USUAL_PERCENTILE
from boxforge.calib.int8.observe import Observer
from boxforge.calib.options import Data, Options
from boxforge.errors import InputError
from boxforge.feeding import Sample

#: More add time and change no range.
_MOST_TAKEN = 512

_log = logging.getLogger(__name__)


def divided(data: Data) -> tuple[list[Sample], list[Sample]]:
    """The samples to calibrate on, and the judging ones that are not among them.

    Where there is one set for both jobs, it is split by content, so that names do not matter.
    """
    own = distinct(data.calibration or ())
    unseen = not_among(data.images, {one.digest() for one in own})
    if own and (unseen or not data.images):
        return own, unseen
    pool = own or distinct(data.images)
    if len(pool) < 2:
        raise InputError(
            "INT8 needs some images to calibrate on and others to be judged on: "
            "give more with --images, or a second set with --calib-images"
        )
    judged = {one.digest() for one in data.images}
    shared = sorted(judged.intersection(one.digest() for one in pool))
    own = not_among(pool, set(shared[min(len(shared) // 2, _MOST_TAKEN) :]))
    return own, not_among(data.images, {one.digest() for one in own})


def halved(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """As `divided`, where no images were named to judge the budget."""
    if len(distinct(samples)) < 2:
        raise InputError(
            "INT8's budget is judged on images that it was not calibrated on: give more than one, "
            "or a second set with --val-images, or --max-drop off"
        )
    return divided(Data(samples))


def distinct(samples: Iterable[Sample]) -> list[Sample]:
    return list({one.digest(): one for one in samples}.values())


def not_among(samples: Iterable[Sample], digests: Collection[str]) -> list[Sample]:
    return [one for one in samples if one.digest() not in digests]


def observed(
    model: onnx.ModelProto,
    batches: Iterable[Batch],
    profiled: Collection[str] = (),
    percentile: float = USUAL_PERCENTILE,
) -> Calibration:
    """Every tensor's peak, and INT8 ranges for those in `profiled`."""
    found = nms_op_of(model)
    tail = None
    if found:  # Under a low threshold, even noise gives detections.
        tail = Tail(found, score_threshold=max(found.values["score_threshold"], USUAL_THRESHOLD))
    observer, detections = Observer(model, profiled, tail.inputs if tail else ()), 0
    for batch in batches:
        tensors = observer.add(*batch)
        detections += sum(map(len, tail(tensors, batch.samples))) if tail else 0
    fitting = {n: h for n, h in observer.histograms.items() if observer.peaks[n] < LARGEST_HALF}
    ranges = {
        method: {name: one.range_by(method, percentile) for name, one in fitting.items()}
        for method in METHODS
    }
    counted = detections if tail else None
    return Calibration(ranges, observer.peaks, percentile=percentile, detections=counted)


def calibrated(
    model: onnx.ModelProto,
    profiled: Collection[str],
    batches: Batches,
    samples: Sequence[Sample],
    percentile: float | None,
    given: Sequence[Sample],
) -> Calibration:
    """On `samples`, which are all or part of those `given` for it."""
    _log.info("Calibrating on %d images", len(samples))
    seen = [one.digest() for one in samples]
    return replace(
        observed(model, batches.of(samples), profiled, percentile or USUAL_PERCENTILE),
        model=model_key(batches.model),
        preprocessing=batches.spec.to_dict(),
        images=tuple(sorted(seen)),
        held_out=tuple(sorted({one.digest() for one in given}.difference(seen))),
    )


def check_is_fresh(options: Options, batches: Batches, data: Data) -> None:
    if not (cache := options.cache):
        return
    images = None if data.calibration is None else [one.digest() for one in data.calibration]
    reason = cache.why_stale(model_key(batches.model), batches.spec.to_dict(), images)
    if not reason and cache.model and options.percentile not in (None, cache.percentile):
        reason = f"its percentile is {cache.percentile}, not {options.percentile}"
    if reason:
        raise InputError(f"the calibration {options.cache_file} is stale: {reason}")


def warnings_about_fixed_inputs(
    inputs: Sequence[str], batches: Batches, samples: Sequence[Sample]
) -> list[str]:
    """For those of `inputs` that are the same in every sample."""
    fixed: dict[str, np.ndarray] | None = None
    for feeds, _ in batches.quietly().of(samples if inputs else ()):
        if fixed is None:
            fixed = {name: feeds[name] for name in inputs}
        fixed = {name: one for name, one in fixed.items() if np.array_equal(one, feeds[name])}
        if not fixed:
            break
    return [
        f"the input {name} leads to INT8 layers but never changed during calibration, so other "
        "values may be clipped: calibrate on .npz samples that cover them"
        for name in fixed or ()
    ]


def warnings_about(calibration: Calibration) -> list[str]:
    if calibration.detections != 0:
        return []
    warning = (
        "the model detects nothing in the calibration images, so the preprocessing is probably "
        "wrong: check the scale, mean, std and channel order"
    )
    _log.warning("warning: %s", warning)
    return [warning]
