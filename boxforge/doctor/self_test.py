"""Builds, runs and verifies the sample through the plugin, on this machine's GPU."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import boxforge
from boxforge.artifact.folder import MODEL_FILE
from boxforge.commands.conversion import Conversion
from boxforge.doctor.sample import MODEL, scenes
from boxforge.engine import plan_engine
from boxforge.engine.session import EngineSession
from boxforge.errors import reason_of
from boxforge.feeding import ImageFeeder, checked_samples
from boxforge.native import toolchain
from boxforge.rewriting import Rewrite
from boxforge.verify import Progress
from boxforge.verify.judge.judging import OutputsJudge

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
_SEEDS = range(scenes.FIRST_UNSEEN_SEED, scenes.FIRST_UNSEEN_SEED + 8)

RunModel = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SelfTestCheck:
    #: build, verify or runtime.
    name: str
    status: str
    detail: str


def self_test(progress: Progress | None = None) -> list[SelfTestCheck]:
    """Raises MissingCapabilityError where no engine with the plugin can be built.

    Any other fault is a failed check. Nothing is left behind but the plugin in its cache.
    """
    plan_engine("local", require_plugin=True)
    with tempfile.TemporaryDirectory(prefix="boxforge-") as folder:
        scenes.write_scenes(Path(folder), _SEEDS)
        images, output = Path(folder, "images"), Path(folder, "out")
        try:
            result = boxforge.convert(
                MODEL, images, output, precision="fp16", require_plugin=True, progress=progress
            )
        except boxforge.BoxforgeError as error:
            return [SelfTestCheck("build", FAILED, str(error))]
        except Exception as error:  # Finding faults of other libraries is this test's purpose.
            return [SelfTestCheck("build", FAILED, reason_of(error))]
        checks = check_conversion(result)
        if result.engine_ran:
            checks.append(_check_runtime(result, images))
        return checks


def check_conversion(result: Conversion) -> list[SelfTestCheck]:
    engine = result.engine
    if engine.error or not engine.plugin_file:
        return [
            SelfTestCheck("build", FAILED, engine.error or "no engine with the plugin was built")
        ]
    failures = result.failures or ([] if result.engine_ran else ["the engine did not run"])
    count = result.verdict.reference_detections
    matched = f"the engine matches the original, on {count} detections"
    return [
        SelfTestCheck("build", PASSED, f"an FP16 engine, with {engine.plugin_file}"),
        SelfTestCheck("verify", FAILED if failures else PASSED, "; ".join(failures) or matched),
    ]


def _check_runtime(result: Conversion, images: Path) -> SelfTestCheck:
    if not toolchain.is_installed("pycuda"):
        return SelfTestCheck("runtime", SKIPPED, "pycuda is not installed")
    _log.info("Running the engine with boxforge.load")
    try:
        folder = result.folder
        engine = boxforge.load(folder / str(result.engine.file))
        assert isinstance(engine, EngineSession)
        with engine:
            return check_against_cpu(engine.run, result.rewrite, folder / MODEL_FILE, images)
    except Exception as error:
        return SelfTestCheck("runtime", FAILED, reason_of(error))


def check_against_cpu(run: RunModel, rewrite: Rewrite, model: Path, images: Path) -> SelfTestCheck:
    """Holds `run` to the converted file `model` on the CPU, within FP16's tolerance."""
    assert rewrite.rules
    feeder = ImageFeeder(rewrite.model, checked_samples(rewrite.model, images))
    on_cpu, judge = boxforge.load(model), OutputsJudge("boxforge.load", rewrite.rules, "fp16")
    for name, (feeds, _) in zip(feeder.names, feeder.batches(), strict=True):  # Its batch is 1.
        expected, actual = judge.observe(on_cpu.run(feeds), 0), judge.observe(run(feeds), 0)
        judge.count(name, expected, actual, judge.compare(expected, actual))
    if failures := judge.verdict.failures:
        return SelfTestCheck("runtime", FAILED, "; ".join(failures))
    counts = f"{judge.totals.matched} of {judge.verdict.reference_detections}"
    return SelfTestCheck("runtime", PASSED, f"boxforge.load matches the CPU on {counts} detections")


def failures_of(checks: Sequence[SelfTestCheck]) -> list[str]:
    return [f"{check.name}: {check.detail}" for check in checks if check.status == FAILED]
