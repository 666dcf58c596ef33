"""Hashes, locks, flushes and signals, as file systems and Python need them handled."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

_MOST_SEPARATE_FLUSHES = 100

_log = logging.getLogger(__name__)


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def real_path(path: Path) -> Path:
    """Unlike `resolve`, it raises nothing for a loop of links."""
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The folder itself is locked, so no file is left. Where that cannot be done, work goes on."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _log.info("Waiting for another run that writes %s", folder)
                fcntl.flock(handle, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # A fork shares the handle.
        yield


def flush(paths: Sequence[Path]) -> None:
    """To the disk. This is also where a network file system first says that it is full."""
    if len(paths) > _MOST_SEPARATE_FLUSHES:
        os.sync()
        return
    for path in paths:
        try:
            handle = os.open(path, os.O_RDONLY)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.ENOENT):
                raise


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """They take effect at the end. A signal mask would not do, as any thread may receive them."""
    deferred = list[int]()
    is_main = threading.current_thread() is threading.main_thread()
    try:
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ():
                if (before := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    stack.callback(signal.signal, number, before)
                    signal.signal(number, lambda received, _: deferred.append(received))
            yield
    finally:
        for received in deferred:
            signal.raise_signal(received)
