"""Child processes that end with this one, however it ends."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

# Its input ends when we die. The kernel's parent-death signal would miss a compiler's own children.
_WATCHER = 'read group || exit; read rest; kill -s KILL -- "-$group"'


@contextlib.contextmanager
def supervised(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """As `Popen`. An exception in the block, or our death, kills the child and all it started."""
    options = {"stdin": subprocess.DEVNULL, **options, "start_new_session": True}
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHER],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        assert watcher.stdin
        try:
            with subprocess.Popen(command, **options) as child:
                try:
                    watcher.stdin.write(b"%d\n" % child.pid)
                    yield child
                    child.wait()
                except BaseException:
                    with contextlib.suppress(OSError):
                        os.killpg(child.pid, signal.SIGKILL)
                    child.wait()
                    raise
        finally:
            watcher.kill()
