"""The `detect` command. Its parameters are those of `boxforge.detect`, by name."""

import contextlib
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from boxforge.cli import options
from boxforge.cli.display import progress_bar, show_sections, silence
from boxforge.cli.flags import with_flags
from boxforge.cli.preprocessing_flags import with_preprocessing_flags
from boxforge.errors import NoSpaceError


@with_preprocessing_flags
@with_flags(options.RULES)
def detect(
    context: typer.Context,
    model: Annotated[Path, Argument(help="A converted model, an original export or an engine.")],
    images: Annotated[list[Path], Argument(help="Images, or folders of them.")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A file, or a folder for yolo and dota. Default: standard output.",
        ),
    ] = None,
    format: Annotated[
        str, Option(metavar="json|coco|yolo|dota", help="How to write the detections.")
    ] = "json",
    draw: Annotated[
        Path | None, Option(metavar="DIR", help="Also save the images with their boxes here.")
    ] = None,
    names: Annotated[
        str | None,
        Option(metavar="FILE|coco", help="Class names: one on each line, or a data.yaml."),
    ] = None,
    annotations: Annotated[
        Path | None, Option(metavar="FILE", help="COCO labels to take image and category ids from.")
    ] = None,
    clip: Annotated[
        bool, Option(help="Cut upright boxes to the image, and drop any box outside it.")
    ] = True,
    head: options.Head = None,
    preprocessing: options.Preprocessing = None,
    force: options.Force = False,
) -> None:
    """Find the objects in images, and write or draw them in each image's own pixels."""
    from boxforge import detecting

    output = None if output == Path("-") else output
    context.params.update(output=output or sys.stdout, format=format.lower())
    try:
        with progress_bar() as progress:
            run = detecting.detect(**context.params, progress=progress)
    except OSError as error:
        if not output and isinstance(error, BrokenPipeError | NoSpaceError):
            silence(sys.stdout)
        if isinstance(error, BrokenPipeError):  # As after `| head`. Typer would exit with 1.
            raise typer.Exit(128 + signal.SIGPIPE) from None
        raise
    # Standard output holds the detections or the summary, never both.
    with contextlib.redirect_stdout(sys.stdout if output else sys.stderr):
        show_sections([*run.sections(), ("Wrote", [str(one) for one in (output, draw) if one])])
