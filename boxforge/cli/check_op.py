"""The `check-op` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from boxforge.cli.display import show_sections
from boxforge.errors import InputError


def check_op(
    path: Annotated[Path, Argument(help="An op's folder, its op.py, or a folder of ops.")],
    model: Annotated[
        Path | None, Option(help="Also apply the op's rules to this ONNX model, and compare.")
    ] = None,
    images: Annotated[
        Path | None, Option(help="Images or tensors for the model. Default: random inputs.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Draws other cases.")] = 0,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Hold an attribute at this value."),
    ] = None,
    time_limit: Annotated[
        float, Option(metavar="SECONDS", help="The longest that one run of a kernel may take.")
    ] = 20,
) -> None:
    """Test your own op: alone, in a two-node graph, and in a whole model if one is given."""
    from boxforge import op_checks

    for setting in (one for one in settings or () if "=" not in one):
        raise InputError(f"--set takes NAME=VALUE, not {setting!r}")
    attributes = dict(one.split("=", 1) for one in settings or ())
    result = op_checks.check_op(path, model, images, seed, attributes, time_limit=time_limit)
    names = ", ".join(one.name for one in result.subjects)
    outcome = ("PASS", [names]) if result.passed else ("FAIL", result.failures)
    show_sections([*result.sections(), outcome])
    if not result.passed:
        raise typer.Exit(1)
