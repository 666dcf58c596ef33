"""What an export reports."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Export:
    folder: Path
    #: Relative to `folder`.
    files: tuple[str, ...]
    #: Each file that the server needs and that is not there yet, with how to get it.
    missing: tuple[str, ...]
    warnings: tuple[str, ...]
    #: Shell lines: Triton's starts the server, and DeepStream's build the parser.
    commands: tuple[str, ...]

    def sections(self) -> list[tuple[str, list[str]]]:
        return [
            ("Wrote", [str(self.folder), ", ".join(self.files)]),
            ("Warning", list(self.warnings)),
            ("Missing", list(self.missing)),
            ("Then run" if self.missing else "Run", list(self.commands)),
        ]
