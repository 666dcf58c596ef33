"""Libraries that are compiled on first need, for this machine, into a locked cache."""

from __future__ import annotations

import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from boxforge.errors import BoxforgeError
from boxforge.files import write_atomically

SOURCES = Path(__file__).parents[1] / "plugins"


def cache_folder() -> Path:
    if chosen := os.environ.get("BOXFORGE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "boxforge"


def cached_build(name: str, settings: object, build: Callable[[Path], None]) -> Path:
    """`build(folder)` leaves the file `name` there. It runs once for these sources and settings."""
    identity = hashlib.sha256(repr((name, settings)).encode())
    for source in sorted(path for path in SOURCES.rglob("*") if path.is_file()):
        identity.update(source.name.encode() + source.read_bytes())
    library = cache_folder() / identity.hexdigest()[:20] / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.is_file():
            with tempfile.TemporaryDirectory() as folder:
                build(Path(folder))
                write_atomically(library, Path(folder, name).read_bytes())
    return library


def run_tool(*command: object) -> str:
    logging.getLogger(__name__).debug("running %s", shlex.join(map(str, command)))
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        lines = (done.stderr or done.stdout).strip().splitlines()
        # The first error is the cause of the others.
        first = next((n for n, line in enumerate(lines) if "error" in line.lower()), len(lines))
        shown = lines[max(min(first - 1, len(lines) - 20), 0) :][:20]
        raise BoxforgeError("\n".join(["the CUDA code did not compile:", *shown]))
    return done.stdout
