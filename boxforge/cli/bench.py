"""The `bench` command. Its parameters are those of `boxforge.bench`, by name."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from boxforge.cli import options
from boxforge.cli.display import progress_bar, show_sections
from boxforge.cli.preprocessing_flags import with_preprocessing_flags


@with_preprocessing_flags
def bench(
    context: typer.Context,
    original: Annotated[Path, Argument(help="An ONNX model, an engine, or a converted folder.")],
    converted: Annotated[Path | None, Argument(help="Another, to compare with it.")] = None,
    images: Annotated[
        Path | None,
        Option(help="Real images, or .npy or .npz tensors. Default: a synthetic input."),
    ] = None,
    batch: Annotated[int | None, Option(help="Samples in a call. Default: the model's.")] = None,
    iterations: Annotated[int | None, Option(help="Stop after this many calls a side.")] = None,
    seconds: Annotated[
        float | None, Option(help="Stop after this long. Default: 5, without --iterations.")
    ] = None,
    warmup: Annotated[int, Option(help="Calls a side before the clock starts.")] = 5,
    json: Annotated[Path | None, Option(metavar="FILE", help="Also write the result here.")] = None,
    preprocessing: options.Preprocessing = None,
    force: options.Force = False,
) -> None:
    """Time a model against its conversion: p50, p90 and throughput."""
    from boxforge import benchmarking

    with progress_bar() as progress:
        result = benchmarking.bench(**context.params, progress=progress)
    show_sections([*result.sections(), ("Wrote", [str(json)] if json else [])])
