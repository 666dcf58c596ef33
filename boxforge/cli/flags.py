"""Groups of flags that several commands take."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

Command = Callable[..., None]
#: By parameter name: its annotation, which holds the Option, and its default.
Flags = Mapping[str, tuple[Any, Any]]


def with_flags(*groups: Flags) -> Callable[[Command], Command]:
    """Adds them to a command, which finds their values in `context.params`."""
    flags = {name: flag for group in groups for name, flag in group.items()}

    def decorate(command: Command) -> Command:
        def run(**arguments: Any) -> None:
            command(**{name: one for name, one in arguments.items() if name not in flags})

        return standing_for(command, flags, run)

    return decorate


def standing_for(command: Command, flags: Flags, run: Command) -> Command:
    """To typer, `run` then looks like `command` with these flags too."""
    signature = inspect.signature(command, eval_str=True)
    parameters = [*signature.parameters.values()] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, (kind, default) in flags.items()
    ]
    functools.update_wrapper(run, command)
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run
