"""Writes the pages that entry.py shows: `python -m boxforge.cli.help_pages`."""

import json
from collections.abc import Iterator
from typing import Any

from typer.main import get_command
from typer.testing import CliRunner

from boxforge.cli.entry import HELP_FILE
from boxforge.cli.main import app


def commands(command: Any = None, *words: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each with the words that name it. The program itself has none."""
    yield words, (command := command or get_command(app))
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, *words, name)


def _page(words: tuple[str, ...]) -> list[str]:
    return CliRunner().invoke(app, [*words, "--help"], prog_name="boxforge").output.splitlines()


if __name__ == "__main__":
    pages = {" ".join(words): _page(words) for words, _ in commands()}
    HELP_FILE.write_text(json.dumps(pages, indent=0) + "\n", encoding="utf-8")
