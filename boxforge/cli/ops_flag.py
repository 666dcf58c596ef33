"""The flag --ops, which every command takes."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

_HELP = "Your own op: its op.py, its folder, or a folder of such folders; repeatable."


def with_ops_flag(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def knowing_ops(ops: list[Path] | None = None, **arguments: Any) -> None:
        from boxforge.ops.registry import using_ops

        if "context" in arguments:
            arguments["context"].params.pop("ops", None)
        with using_ops(ops):
            command(**arguments)

    signature = inspect.signature(command, eval_str=True)
    annotation = Annotated[list[Path] | None, Option("--ops", metavar="PATH", help=_HELP)]
    flag = inspect.Parameter(
        "ops", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
    parameters = [*signature.parameters.values(), flag]
    knowing_ops.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    knowing_ops.__annotations__ = {one.name: one.annotation for one in parameters}
    return knowing_ops
