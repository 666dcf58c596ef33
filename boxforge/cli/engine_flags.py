"""The flags that `convert` and `build` share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

TARGET_NAMES = "orin|thor|t4|a100|l4|h100|rtx|local"


def engine_option(text: str, *flags: str, metavar: str | None = None) -> Any:
    return Option(*flags, metavar=metavar, help=text, rich_help_panel="Engine")


def _switch(flag: str, text: str) -> tuple[Any, bool]:
    return Annotated[bool, engine_option(text, flag)], False


def _value(kind: Any, text: str, metavar: str | None = None) -> tuple[Any, None]:
    return Annotated[kind | None, engine_option(text, metavar=metavar)], None


BUILDING = {
    "require_plugin": _switch("--require-plugin", "Exit 3 unless the engine can hold the plugin."),
    "min_shapes": _value(str, "The least input, such as images:1x3x320x320.", "SHAPES"),
    "opt_shapes": _value(str, "The input to tune for.", "SHAPES"),
    "max_shapes": _value(str, "The greatest input.", "SHAPES"),
    "max_batch": _value(int, "Take from one image to this many at once."),
    "workspace": _value(str, "Scratch memory, such as 2G. Default: the target's.", "SIZE"),
    "timing_cache": _value(Path, "Read and update the builder's timings here.", "FILE"),
    "optimization_level": _value(int, "0 builds fastest, 5 searches longest."),
    "version_compatible": _value(bool, "Embed the runtime and the plugin, for later TensorRTs."),
    "rebuild": _switch("--rebuild", "Build even if nothing has changed."),
}
