"""Scratch folders that outlive a killed process only until the next one is made beside them."""

from __future__ import annotations

import contextlib
import fcntl
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from boxforge.errors import NoSpaceError
from boxforge.files.basics import signals_deferred

#: Locked while its process lives. A file, since only those are locked across machines.
_OWNER, _UNCLAIMED = "owner", "unclaimed"
_NAME = re.compile(r"\.boxforge-[0-9a-f]{32}")
_SECONDS_TO_FIND_AN_OWNER = 24 * 3600


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """An empty, private folder where the system keeps temporary files."""
    parent = Path(tempfile.gettempdir())
    with NoSpaceError.naming(parent), scratch_in(parent, 0o700) as scratch:
        (scratch / "work").mkdir()
        yield scratch / "work"


@contextlib.contextmanager
def scratch_in(parent: Path, mode: int = 0o777) -> Iterator[Path]:
    sweep(parent)
    scratch, owner = parent / f".boxforge-{uuid.uuid4().hex}", None
    try:
        scratch.mkdir(mode)
        owner = (scratch / _UNCLAIMED).open("wb")
        with contextlib.suppress(OSError):  # Without locks, it stays unclaimed.
            fcntl.flock(owner, fcntl.LOCK_EX)
            (scratch / _UNCLAIMED).replace(scratch / _OWNER)
        yield scratch
    finally:
        with signals_deferred():
            discard(scratch)
            if owner:
                owner.close()
                discard(scratch)  # NFS keeps a file that is open.


def sweep(parent: Path) -> None:
    """Removes the scratch folders of processes that have died."""
    with contextlib.suppress(OSError):
        for scratch in [entry for entry in parent.iterdir() if _NAME.fullmatch(entry.name)]:
            with contextlib.suppress(OSError):
                if not scratch.is_symlink() and _is_abandoned(scratch):
                    discard(scratch)


def discard(scratch: Path) -> None:
    """The owner goes last, so that what a kill leaves of this is swept too."""
    with contextlib.suppress(OSError):
        for entry in list(scratch.iterdir()):
            shutil.rmtree(entry, ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)


def is_in_use(scratch: Path, seconds_without_locks: float) -> bool:
    """Where files cannot be locked, it counts as in use for that long after its last change."""
    if not any((scratch / name).is_file() for name in (_OWNER, _UNCLAIMED)):
        return False
    try:
        return not _is_abandoned(scratch, seconds_without_locks)
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _is_abandoned(scratch: Path, seconds: float = _SECONDS_TO_FIND_AN_OWNER) -> bool:
    if not (scratch / _OWNER).is_file():
        return abs(time.time() - scratch.stat().st_mtime) > seconds
    with (scratch / _OWNER).open("r+b") as owner:
        fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return True
