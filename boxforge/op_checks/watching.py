"""Runs the checks in a child process, and names a crash or a hang by what it was doing."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import IO, Any, TextIO

from boxforge._util.processes import supervised
from boxforge.errors import BoxforgeError, InputError, MissingCapabilityError
from boxforge.op_checks.results import Cause, Failure, Fault, SubjectResult

WHOLE_MODEL = "the whole model"
#: For starting, compiling and running a whole model.
_SLOW_SECONDS = 600
_ERRORS = {kind.exit_status: kind for kind in (BoxforgeError, InputError, MissingCapabilityError)}
_SIGNALS: dict[int, str] = {
    signal.SIGSEGV: "touches memory far outside its buffers, or at an unaligned address",
    signal.SIGBUS: "touches memory at an unaligned address",
    signal.SIGFPE: "divides an integer by zero",
    signal.SIGABRT: "aborts",
    signal.SIGKILL: "is killed, perhaps for lack of memory",
}


@dataclass(frozen=True)
class CheckJob:
    path: str
    #: The names of ops, then perhaps WHOLE_MODEL, which is left out if one of them fails.
    subjects: list[str]
    #: Both by the op's name.
    libraries: dict[str, str]
    attributes: dict[str, dict[str, Any]]
    seed: int = 0
    model: str | None = None
    images: str | None = None
    gpu_library: str | None = None
    gpu_name: str = ""
    #: These get a second try, in memory where a stray access does not crash.
    crashed: list[str] = field(default_factory=list)
    has_failed: bool = False


def watch(job: CheckJob, time_limit: float) -> list[SubjectResult]:
    done: dict[str, SubjectResult] = {}
    crashes: dict[str, Failure] = {}
    while waiting := [name for name in job.subjects if name not in done]:
        has_failed = bool(crashes) or any(subject.failure for subject in done.values())
        if waiting == [WHOLE_MODEL] and has_failed:
            break
        rest = replace(job, subjects=waiting, crashed=list(crashes), has_failed=has_failed)
        subjects, status = _one_child(rest, time_limit)
        last = subjects[-1]
        if status == -signal.SIGSEGV and last.failure and last.name not in (*crashes, WHOLE_MODEL):
            crashes[subjects.pop().name] = last.failure
        for subject in subjects:
            done[subject.name] = subject
            if subject.name in crashes and not subject.failure:
                subject.failure, subject.lines = crashes[subject.name], subject.lines[:1]
    return [done[name] for name in job.subjects if name in done]


def _one_child(job: CheckJob, time_limit: float) -> tuple[list[SubjectResult], int | None]:
    """The subjects that it began, and its exit status, or None if it had to be stopped."""
    subjects, doing, case, is_open = list[SubjectResult](), "starting", "", True
    limit = [float(_SLOW_SECONDS)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-m", "boxforge.op_checks.child"]
    pipe = subprocess.PIPE
    with supervised(command, stdin=pipe, stdout=pipe, env=environment) as child:
        assert child.stdin and child.stdout
        try:
            with child.stdin:
                child.stdin.write(json.dumps(asdict(job)).encode())
            for kind, *details in _events(child.stdout, limit):
                if kind == "start":
                    subjects.append(SubjectResult(details[0]))
                elif kind == "line":
                    subjects[-1].lines.append(tuple(details))
                elif kind == "doing":
                    doing, case, is_slow = details
                    limit[0] = max(time_limit, _SLOW_SECONDS) if is_slow else time_limit
                elif kind in ("suspect", "failure"):
                    subjects[-1].failure = Failure(Cause[details[0]], details[1])
                elif kind == "error":
                    raise _ERRORS[details[0]](details[1])
                if not (is_open := kind != "end"):
                    limit[0] = _SLOW_SECONDS
            status: int | None = child.wait()
        except TimeoutError:
            status = None
        finally:
            child.kill()
    if not subjects:
        raise BoxforgeError(f"the process that runs the checks did not start: status {status}")
    if is_open and not subjects[-1].failure:
        if status is None:
            fault = Fault(Cause.ENDLESS, f"{doing} has not returned after {limit[0]:g} s", case)
        else:
            how = _SIGNALS.get(-status, f"ends the process with status {status}")
            fault = Fault(Cause.CRASH, f"{doing} {how}", case)
        subjects[-1].failure = Failure(fault.cause, str(fault))
    return subjects, status if is_open else 0


def _events(stream: IO[bytes], limit: list[float]) -> Iterator[list[Any]]:
    """Raises TimeoutError after `limit[0]` seconds of silence."""
    rest = b""
    while select.select([stream], [], [], limit[0])[0]:
        if not (chunk := os.read(stream.fileno(), 1 << 16)):
            return
        *lines, rest = (rest + chunk).split(b"\n")
        yield from map(json.loads, lines)
    raise TimeoutError


class Reporter:
    """What the child tells its parent: a line of JSON for each event."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def send(self, *event: object) -> None:
        print(json.dumps(event), file=self._stream, flush=True)

    def say(self, heading: str, line: str) -> None:
        self.send("line", heading, line)

    def doing(self, what: str, case: object = None, is_slow: bool = False) -> None:
        """If no other event follows, this is what crashed or hung."""
        self.send("doing", what, str(case or ""), is_slow)

    def suspect(self, fault: Fault) -> None:
        """It stands if the search for its cause does not come back."""
        self.send("suspect", fault.cause.name, str(fault))

    def fail(self, fault: Fault) -> None:
        self.send("failure", fault.cause.name, str(fault))
