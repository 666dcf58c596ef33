"""The command `build`, and the flags that it shares with `convert`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from boxforge.cli import options
from boxforge.cli.display import progress_bar, show_outcome, show_sections

_ENGINE = "Engine"
TARGET_NAMES = "orin|thor|t4|a100|l4|h100|rtx|local"


def _option(text: str, *flags: str, metavar: str | None = None) -> typer.models.OptionInfo:
    return Option(*flags, metavar=metavar, help=text, rich_help_panel=_ENGINE)


Target = Annotated[
    str, _option(f"{TARGET_NAMES}. Another machine gets a bundle to finish.", metavar="NAME")
]
RequirePlugin = Annotated[
    bool, _option("Exit 3 unless the engine can hold the plugin.", "--require-plugin")
]
MinShapes = Annotated[
    str | None, _option("The least input, such as images:1x3x320x320.", metavar="SHAPES")
]
OptShapes = Annotated[str | None, _option("The input to tune for.", metavar="SHAPES")]
MaxShapes = Annotated[str | None, _option("The greatest input.", metavar="SHAPES")]
MaxBatch = Annotated[int | None, _option("Take from one image to this many at once.")]
Workspace = Annotated[
    str | None, _option("Scratch memory, such as 2G. Default: the target's.", metavar="SIZE")
]
TimingCache = Annotated[
    Path | None, _option("Read and update the builder's timings here.", metavar="FILE")
]
OptimizationLevel = Annotated[int | None, _option("0 builds fastest, 5 searches longest.")]
VersionCompatible = Annotated[
    bool | None, _option("Embed the runtime and the plugin, for later TensorRTs.")
]
Rebuild = Annotated[bool, _option("Build even if nothing has changed.", "--rebuild")]


def build(
    context: typer.Context,
    folder: Annotated[Path, Argument(help="A bundle, or any folder that `convert` wrote.")],
    images: Annotated[
        Path | None, Option(help="Images to verify on. Default: the bundle's own.")
    ] = None,
    original: Annotated[Path | None, Option(help="The model to hold the engine to.")] = None,
    tolerance: options.Tolerance = None,
    target: Annotated[
        str | None, _option(f"{TARGET_NAMES}. Default: the bundle's.", metavar="NAME")
    ] = None,
    require_plugin: RequirePlugin = False,
    min_shapes: MinShapes = None,
    opt_shapes: OptShapes = None,
    max_shapes: MaxShapes = None,
    max_batch: MaxBatch = None,
    workspace: Workspace = None,
    timing_cache: TimingCache = None,
    optimization_level: OptimizationLevel = None,
    version_compatible: VersionCompatible = None,
    rebuild: Rebuild = False,
) -> None:
    """Build the engine of a converted folder on this machine, and check its detections."""
    from boxforge import finishing

    with progress_bar() as progress:
        result = finishing.build(**context.params, progress=progress, build_progress=progress)
    show_sections([*result.sections(), ("Wrote", [str(folder)])])
    if result.verdict or result.failures:
        show_outcome(result.failures, bool(result.verdict and result.verdict.rules))
    raise typer.Exit(0 if result.passed else 1)
