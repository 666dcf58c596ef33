"""What the child process tells its parent: a line of JSON for each event."""

from __future__ import annotations

import json
from typing import TextIO

from boxforge.op_checks.faults import Fault


class Reporter:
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
