"""The main job: recognise, replace, set the precision, build, verify, write."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boxforge.feeding import PreprocessingLike, resolve_preprocessing
from boxforge.files import StrPath, check_output, staged, write_atomically
from boxforge.graph_rewrite import Interface
from boxforge.graph_rewrite.samples import Samples
from boxforge.models import model_files, read_model
from boxforge.results import Conversion, Rewrite
from boxforge.rewriting import Choices, rewrite_model

if TYPE_CHECKING:
    from boxforge.verify import Progress

_log = logging.getLogger(__name__)


def rewrite(
    model: StrPath,
    output: StrPath,
    *,
    precision: str = "fp32",
    head: StrPath | None = None,
    preprocessing: PreprocessingLike = None,
    keep_outputs: bool = False,
    dump: StrPath | None = None,
    extra_outputs: bool = False,
    threshold_inputs: bool = False,
    **rules: Any,
) -> Rewrite:
    """Writes `model` to the file `output`, with its post-processing as one op.

    `rules` may set any field of `NmsRules`. `head` and `preprocessing` are TOML files or presets.
    `preprocessing` may also be a `Preprocessing`, or a mapping of the keys to change.
    With `keep_outputs`, the model returns what its own NMS did. With `extra_outputs`, it also
    returns det_indices and num_overflow. With `threshold_inputs`, it takes both thresholds as
    inputs. The folder `dump` gets the graph after each pass.
    """
    interface = Interface(extra_outputs, threshold_inputs, keep_outputs)
    choices = Choices.checked(precision, rules, head, preprocessing, interface, dump)
    check_output(Path(output), model_files(Path(model)))
    result = rewrite_model(Path(model), read_model(Path(model)), choices)
    write_atomically(Path(output), result.model.SerializeToString())
    return result


def convert(
    model: StrPath,
    images: StrPath | None,
    output: StrPath,
    *,
    precision: str = "fp16",
    target: str = "local",
    require_plugin: bool = False,
    head: StrPath | None = None,
    preprocessing: PreprocessingLike = None,
    keep_outputs: bool = False,
    dump: StrPath | None = None,
    extra_outputs: bool = False,
    threshold_inputs: bool = False,
    progress: Progress | None = None,
    **rules: Any,
) -> Conversion:
    """Rewrites `model`, builds an engine, checks the detections, and fills the folder `output`.

    `images` holds images or ready tensors, and may be None for a model that takes no image. A
    quantised backbone that TensorRT cannot parse is dequantised.
    A failed check is not an exception: see `passed` and `failures`.
    """
    # Imported here, so that `rewrite` does not wait for Polygraphy and Jinja.
    from boxforge import bundle
    from boxforge.engine import build_engine, engine_runner, plan_engine
    from boxforge.verify import checked_samples, verify_prepared

    source, folder = Path(model), Path(output)
    interface = Interface(extra_outputs, threshold_inputs, keep_outputs)
    choices = Choices.checked(precision, rules, head, preprocessing, interface, dump)
    check_output(folder, is_folder=True)
    for name in bundle.FILES:
        check_output(folder / name, model_files(source))
    original = read_model(source)
    original = resolve_preprocessing(original, choices.preprocessing).applied_to(original)
    samples, plan = checked_samples(original, images), plan_engine(target, require_plugin)
    rewritten = rewrite_model(source, original, choices, dequantise=True)
    feeds = rewritten.found.feeds if rewritten.found else next(Samples.choices(original)).usual()

    with staged(folder, bundle.FILES) as staging:
        if plan.builder:
            _log.info("Building the engine with %s", plan.builder)
        engine = build_engine(plan, rewritten.model, staging, feeds)
        _log.info("Comparing results%s", f" on {len(samples)} images" if samples else "")
        verdict = verify_prepared(
            original,
            rewritten.prepared,
            rewritten.found,
            rewritten.model,
            samples,
            open_engine=partial(engine_runner, engine, staging) if engine.runs_here else None,
            progress=progress,
        )
        result = Conversion(rewritten, engine, verdict, folder)
        bundle.write(result, staging)
    return result
