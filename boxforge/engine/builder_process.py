"""Runs TensorRT's builder in a process of its own, and follows its progress.

Polygraphy picks TensorRT or TensorRT-RTX when it is first imported, and a builder may abort.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from boxforge._util.processes import tethered
from boxforge.engine import tensorrt_calls
from boxforge.engine.builder_log import explained
from boxforge.errors import BoxforgeError, NoSpaceError

#: Called with the percentage done, and 100.
BuildProgress = Callable[[int, int], None]
_LINES_KEPT = 2000


def run_builder(
    request: Mapping[str, Any], scratch: Path, progress: BuildProgress | None = None
) -> dict[str, Any]:
    """The result of `build_engine_file` or `describe_layers`, whose arguments `request` holds."""
    asked, reply = scratch / "request.json", scratch / "reply.json"
    asked.write_text(json.dumps(request))
    reply.unlink(missing_ok=True)
    is_rtx, log = bool(request.get("rtx_architectures")), deque[str](maxlen=_LINES_KEPT)
    with (
        asked.open() as given,
        tethered(
            [sys.executable, "-m", tensorrt_calls.__name__, str(reply)],
            stdin=given,
            env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(is_rtx))},
            cwd=scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        for line in process.stdout or ():
            if not (step := re.search(rf"{tensorrt_calls.PROGRESS_MARK} (\d+)$", line)):
                log.append(line.strip())
                logging.getLogger(__name__).debug("builder: %s", log[-1])
            elif progress:
                progress(int(step[1]), 100)
    if progress:
        progress(100, 100)
    answer: dict[str, Any] = {}
    with contextlib.suppress(FileNotFoundError, ValueError):  # It died before or while replying.
        answer = json.loads(reply.read_text())
    if answer and "error" not in answer:
        return answer
    problem = answer.get("error", f"the builder died with status {process.returncode}")
    NoSpaceError.raise_if_told(" ".join([problem, *list(log)[-1:]]), "the engine")
    if process.returncode < 0:
        problem += f" ({signal.strsignal(-process.returncode)})"
    if process.returncode == -signal.SIGKILL:
        problem += ", perhaps out of memory: try a smaller --workspace or --optimization-level"
    raise BoxforgeError(explained(problem, log))
