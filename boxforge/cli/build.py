"""The command `build`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from boxforge.cli import options
from boxforge.cli.display import progress_bar, show_outcome, show_sections, wrote_section
from boxforge.cli.engine_flags import BUILDING, TARGET_NAMES, engine_option
from boxforge.cli.flags import with_flags


@with_flags(BUILDING)
def build(
    context: typer.Context,
    folder: Annotated[Path, Argument(help="A bundle, or any folder that `convert` wrote.")],
    images: Annotated[
        Path | None, Option(help="Images to verify on. Default: the bundle's own.")
    ] = None,
    original: Annotated[Path | None, Option(help="The model to hold the engine to.")] = None,
    tolerance: options.Tolerance = None,
    target: Annotated[
        str | None, engine_option(f"{TARGET_NAMES}. Default: the bundle's.", metavar="NAME")
    ] = None,
    force: options.Force = False,
) -> None:
    """Build the engine of a converted folder on this machine, and check its detections."""
    from boxforge.commands import finishing

    with progress_bar() as progress:
        result = finishing.build(**context.params, progress=progress, build_progress=progress)
    show_sections([*result.sections(), wrote_section(folder, result.folder)])
    if result.verdict or result.failures:
        show_outcome(result.failures, bool(result.verdict and result.verdict.rules))
    raise typer.Exit(0 if result.passed else 1)
