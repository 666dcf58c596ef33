"""Results go to standard output; progress and errors to standard error."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO


def say(text: str, stream: TextIO | None = None) -> None:
    """Names from files stay text: they cannot steer the terminal or break its encoding."""
    stream = stream or sys.stdout
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = stream.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def show_sections(sections: Iterable[tuple[str, Sequence[str]]]) -> None:
    for heading, lines in sections:
        for index, line in enumerate(lines):
            say(f"{heading if index == 0 else '':<11} {line}")


def show_outcome(failures: Sequence[str]) -> None:
    outcome = ("FAIL", failures) if failures else ("PASS", ["the detections match the original's"])
    show_sections([outcome])


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task("Images")

    def advance(done: int, total: int) -> None:
        bar.start()
        bar.update(task, completed=done, total=total)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
