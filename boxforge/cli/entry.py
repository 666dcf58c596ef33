"""The program's start. It answers --help from a file, since typer takes half a second to start."""

import json
import sys
from pathlib import Path

#: Each command's page, by its words. `make generate` writes it.
HELP_FILE = Path(__file__).with_name("help.json")


def main() -> None:
    if sys.argv[-1] == "--help":
        pages = json.loads(HELP_FILE.read_text(encoding="utf-8"))
        if page := pages.get(" ".join(sys.argv[1:-1])):
            print(*page, sep="\n")
            return
    from boxforge.cli import main as commands

    commands.main()
