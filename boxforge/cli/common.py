"""What every command has: --ops, the level of its log, and a quick, plain help page."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from boxforge.cli.display import say
from boxforge.cli.flags import Command, standing_for

_GENERAL = "General"
_OPS_HELP = "Your own op: its op.py, its folder, or a folder of such folders; repeatable."
_FLAGS = {
    "ops": (Annotated[list[Path] | None, Option("--ops", metavar="PATH", help=_OPS_HELP)], None),
    "verbose": (
        Annotated[bool, Option("--verbose", "-v", help="Log each step, and tracebacks.")],
        False,
    ),
    "quiet": (
        Annotated[bool, Option("--quiet", "-q", help="Log only warnings and errors.")],
        False,
    ),
}


def new_app(**settings: Any) -> typer.Typer:
    # Plain text suits pipes, and the stored help pages.
    return typer.Typer(no_args_is_help=True, rich_markup_mode=None, **settings)


def command_of(app: typer.Typer, name: str | None = None) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        summary = (command.__doc__ or "").split("\n")[0]  # By itself it would be cut short.
        app.command(name, cls=_WithSections, short_help=summary)(_with_common_flags(command))
        return command

    return add


def start_logging() -> None:
    root = logging.getLogger()
    if not any(isinstance(one, _ToStandardError) for one in root.handlers):
        root.addHandler(_ToStandardError())
    logging.getLogger("boxforge").setLevel(logging.INFO)


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " * (record.levelno != logging.INFO)
        say(prefix + self.format(record).removeprefix(prefix), sys.stderr)


class _WithSections(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            usual = _GENERAL if parameter.name in (*_FLAGS, "help") else parameter.param_type_name
            title = getattr(parameter, "rich_help_panel", None) or usual
            if record := parameter.get_help_record(ctx):
                sections.setdefault(
                    title if title[0].isupper() else f"{title.title()}s", []
                ).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def _with_common_flags(command: Command) -> Command:
    def run(**arguments: Any) -> None:
        from polygraphy.logger import G_LOGGER

        from boxforge.ops.registry import using_ops

        ops, verbose, quiet = map(arguments.pop, _FLAGS)
        for name in _FLAGS if "context" in arguments else ():
            del arguments["context"].params[name]
        level = logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO
        logging.getLogger("boxforge").setLevel(level)
        # It passes TensorRT's messages on, and would print them among the results.
        before, G_LOGGER.use_python_logging_system = G_LOGGER.use_python_logging_system, True
        try:
            with using_ops(ops):
                command(**arguments)
        finally:
            G_LOGGER.use_python_logging_system = before

    return standing_for(command, _FLAGS, run)
