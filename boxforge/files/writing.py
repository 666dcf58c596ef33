"""Writing outputs whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from boxforge.errors import InputError, NoSpaceError
from boxforge.files.basics import locked, real_path
from boxforge.files.commit import (
    NEW,
    check_has_no_record,
    commit,
    recover,
    recover_while_locked,
    replace_file,
)
from boxforge.files.scratch import scratch_in

StrPath = str | os.PathLike[str]


def check_output(path: Path, inputs: Iterable[Path] = (), is_folder: bool = False) -> None:
    """Fails now, rather than after the work, if `path` cannot or must not be written."""
    real = real_path(path)
    recover(real if is_folder else real.parent)
    if is_folder:
        check_has_no_record(real)
    if os.path.lexists(real) and not path.exists():
        raise InputError(f"cannot write {path}: it leads through a missing folder, or in a loop")
    if _is_our_own_stream(path):
        raise InputError(f"{path} is not a file to write, as boxforge prints there: name another")
    if path.exists() and not (path.is_dir() if is_folder else path.is_file()):
        raise InputError(f"{path} exists and is not a {'folder' if is_folder else 'file'}")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input, and would be overwritten: choose another output")
    folder = _nearest_existing(real if is_folder else real.parent)
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: {folder} is not a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {folder} is not writable")


def check_outputs(paths: Sequence[Path], inputs: Callable[[], Iterable[Path]]) -> None:
    for index, path in enumerate(paths):
        if real_path(path) in map(real_path, paths[:index]):
            raise InputError(f"{path} is named for two outputs")
        check_output(path, inputs())


def write_atomically(path: Path, content: bytes) -> None:
    with staged_file(path) as new:
        new.write_bytes(content)


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """A file to write, which replaces `path`, or what that links to, if all goes well."""
    check_output(path)
    target = real_path(path)
    with staging_for(path, is_folder=False) as staging:
        yield staging / target.name
        target.parent.mkdir(parents=True, exist_ok=True)
        replace_file(staging / target.name, target)


@contextlib.contextmanager
def staged(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """A scratch folder whose files move into `folder`, all or none, if all goes well.

    `names` is read at the end, and is what `committing` takes.
    """
    with staging_for(folder) as staging:
        yield staging
        with committing(staging, folder) as move_in:
            move_in(names)


@contextlib.contextmanager
def staging_for(output: Path, is_folder: bool = True) -> Iterator[Path]:
    """A scratch folder on the output's file system. The output's own folder is not made yet."""
    real = real_path(output)
    nearest = _nearest_existing(real if is_folder else real.parent)
    with NoSpaceError.naming(output), scratch_in(nearest) as scratch:
        (scratch / NEW).mkdir()
        yield scratch / NEW


@contextlib.contextmanager
def committing(staging: Path, folder: Path) -> Iterator[Callable[[Sequence[str]], None]]:
    """Locks `folder`, and gives the function that moves the named files in, all or none.

    A name that was not written is removed from `folder`, as it would be stale. Any other file there
    is left alone. Names may lead into subfolders. The last is the first to go and the last to come.
    """
    real = real_path(folder)
    real.mkdir(parents=True, exist_ok=True)
    with locked(real):
        recover_while_locked(real)
        check_has_no_record(real)
        yield partial(commit, staging.parent, real)


def _is_our_own_stream(path: Path) -> bool:
    """Such as /dev/stdout, which passes for a file when the shell has redirected it to one."""
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(stream)):
                return True
    return False


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
