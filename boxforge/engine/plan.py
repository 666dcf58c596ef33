"""Decides which kind of engine this machine can build."""

from __future__ import annotations

from dataclasses import dataclass

from boxforge.errors import InputError, MissingCapabilityError
from boxforge.native import toolchain
from boxforge.native.toolchain import Gpu

STANDARD, RTX = "tensorrt", "tensorrt-rtx"
ENGINE_FILES = {STANDARD: "model.engine", RTX: "model.rtx.engine"}
TARGETS = ("local", "rtx")

_INSTALL_STANDARD = (
    'on the machine with the GPU, install TensorRT 10.3 or newer (`pip install ".[tensorrt]"`; '
    "JetPack 6.1 or newer has it) and convert there"
)
_INSTALL_RTX = '`pip install ".[rtx]"` in the boxforge folder'


@dataclass(frozen=True)
class EnginePlan:
    #: STANDARD, RTX, or None where there is no builder.
    builder: str | None
    gpu: Gpu | None = None
    #: Why the engine will hold no plugin, or None if it will.
    obstacle: str | None = None

    def advice(self) -> str:
        if self.builder == STANDARD:
            return f"It holds no plugin, only standard layers, because {self.obstacle}."
        advice = f"For an engine with the CUDA plugin, {_INSTALL_STANDARD}."
        if self.builder is None:
            advice += f" For one that builds without a GPU, for RTX cards, run {_INSTALL_RTX}."
        return advice


def plan_engine(target: str = "local", require_plugin: bool = False) -> EnginePlan:
    """Raises MissingCapabilityError rather than settle for less than was asked for."""
    if target not in TARGETS:
        raise InputError(f"the target must be one of {', '.join(TARGETS)}, not {target!r}")
    has_rtx = toolchain.is_installed("tensorrt_rtx")
    if target == "rtx":
        if require_plugin:
            raise InputError("a TensorRT-RTX engine cannot hold the plugin")
        if not has_rtx:
            raise MissingCapabilityError(f"TensorRT-RTX is not installed: run {_INSTALL_RTX}")
        return EnginePlan(RTX, obstacle="the target is rtx")

    gpu = toolchain.find_gpu()
    if gpu and toolchain.is_installed("tensorrt"):
        plan = EnginePlan(STANDARD, gpu, _plugin_obstacle())
    else:
        obstacle = "TensorRT is not installed" if gpu else "this machine has no GPU"
        plan = EnginePlan(RTX if has_rtx else None, obstacle=obstacle)
    if require_plugin and plan.obstacle:
        raise MissingCapabilityError(f"cannot build an engine with the plugin: {plan.obstacle}")
    return plan


def _plugin_obstacle() -> str | None:
    try:
        toolchain.find_tensorrt_headers()
        toolchain.find_nvcc()
        toolchain.find_cmake()
    except MissingCapabilityError as error:
        return str(error)
    return None
