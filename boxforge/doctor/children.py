"""Runs programs and probes, so that whatever happens to them comes back as text."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from boxforge.doctor.probes import MARK, Answer

# The child must find the packages that this process would, and none in the current folder.
_PROBE = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from boxforge.doctor.probes import answer_and_exit; answer_and_exit(sys.argv[1])"
)


class Outcome(NamedTuple):
    printed: str = ""
    error: str | None = None


def run(
    command: Sequence[object], seconds: float, environment: Mapping[str, str] | None = None
) -> Outcome:
    try:
        child = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            env=environment,
            start_new_session=True,
        )
    except OSError as error:
        return Outcome(error=f"it does not start: {error.strerror}")
    try:
        printed, complaints = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGKILL)
            child.communicate(timeout=1)  # A process that is stuck in a driver outlives even this.
        return Outcome(error=f"it gave no answer in {seconds:g} seconds")
    if child.returncode < 0:
        return Outcome(error=f"it crashed: {signal.strsignal(-child.returncode)}")
    if child.returncode:
        lines = (complaints or printed).strip().splitlines() or [f"exit status {child.returncode}"]
        return Outcome(error=next((n for n in lines if "error" in n.lower()), lines[-1]))
    return Outcome(printed)


def ask(probe: str, seconds: float, environment: Mapping[str, str] | None = None) -> Answer:
    outcome = run([sys.executable, "-c", _PROBE, probe, *sys.path], seconds, environment)
    for line in outcome.printed.splitlines():
        if line.startswith(MARK):
            return json.JSONDecoder().raw_decode(line, len(MARK))[0]
    return {"error": outcome.error or "it ended the process"}
