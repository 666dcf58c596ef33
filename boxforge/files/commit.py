"""Replaces several files of a folder as one step, which is undone if it does not end.

The scratch folder holds `new/` and a journal, and is renamed to COMMIT. Every earlier file moves to
`old/` before any new one moves in, so the two are never seen side by side. Removing the journal
ends the step.
"""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import shutil
import stat
import time
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from boxforge.errors import InputError
from boxforge.files.basics import flush, locked, real_path, sha256_of, signals_deferred
from boxforge.files.scratch import discard, is_in_use

COMMIT, NEW = ".boxforge-commit", "new"
_OLD, _JOURNAL, _JOURNAL_FORMAT = "old", "journal.json", 1
_LONGEST_COMMIT_SECONDS = 30

_log = logging.getLogger(__name__)


class _Change(NamedTuple):
    name: str
    had_file: bool
    #: Of the new file. None if there is none.
    sha256: str | None


def recover(folder: Path) -> None:
    """Waits for a commit that is under way there, or undoes one whose process was killed."""
    if os.path.lexists(folder / COMMIT):
        with locked(folder):
            recover_while_locked(folder)


def recover_while_locked(folder: Path) -> None:
    record = folder / COMMIT
    if record.is_symlink():
        return
    # The folder's lock does not reach another machine, and some file systems have none.
    while is_in_use(record, _LONGEST_COMMIT_SECONDS):
        time.sleep(0.05)
    with signals_deferred():
        try:
            if (record / _JOURNAL).is_file():
                _undo(folder, _read_journal(folder))
                _log.warning("A run was killed as it wrote %s: %s", folder, _what_is_back(folder))
        except OSError as error:
            raise InputError(
                f"a run was killed as it wrote {folder}, and the earlier files cannot be put back "
                f"from {record / _OLD}: {error.strerror}"
            ) from None
        discard(record)


def check_has_no_record(folder: Path) -> None:
    """After `recover`, one that is still there can be neither used nor removed."""
    if os.path.lexists(record := folder / COMMIT) and not is_in_use(
        record, _LONGEST_COMMIT_SECONDS
    ):
        raise InputError(f"{record} is in the way, and cannot be removed: remove it yourself")


def _what_is_back(folder: Path) -> str:
    """An earlier file whose place somebody has taken since is kept, elsewhere."""
    old = folder / COMMIT / _OLD
    if all(path.is_dir() for path in old.rglob("*")):
        return "the earlier files are back"
    kept = old.replace(folder / f"earlier-files-{uuid.uuid4().hex[:8]}")
    return f"the earlier files are back, but for those in {kept}, whose places are taken"


def replace_file(new: Path, target: Path) -> None:
    _check_is_replaceable(target)
    _keep_permissions(target, new)
    flush([new])
    new.replace(target)
    flush([target.parent])


def commit(scratch: Path, folder: Path, names: Sequence[str]) -> None:
    """The caller holds the lock of `folder`, and has recovered it."""
    changes = _changes(scratch / NEW, folder, names)
    journal = {"format": _JOURNAL_FORMAT, "inode": scratch.stat().st_ino, "changes": changes}
    (scratch / _JOURNAL).write_text(json.dumps(journal))
    written, record = [change.name for change in changes if change.sha256], folder / COMMIT
    flush([*(scratch / NEW / name for name in written), scratch / _JOURNAL, scratch])
    with signals_deferred():
        scratch.replace(record)
        try:
            flush([folder])
            for change in reversed(changes):
                if change.had_file:
                    _move(folder / change.name, record / _OLD / change.name)
            for name in written:
                _move(record / NEW / name, folder / name)
            _end(folder, changes)
        except BaseException:
            _undo(folder, changes)  # If this fails too, the journal stays for the next run.
            discard(record)
            raise
        discard(record)


def _changes(new: Path, folder: Path, names: Iterable[str]) -> list[_Change]:
    changes = []
    for name in dict.fromkeys(names):
        target = folder / name
        had_file = target.is_symlink() or target.is_file()
        if (new / name).exists():
            _check_is_replaceable(target)
            _keep_permissions(target, new / name)
            changes.append(_Change(name, had_file, sha256_of(new / name)))
        elif had_file:
            changes.append(_Change(name, True, None))
    return changes


def _check_is_replaceable(target: Path) -> None:
    if target.exists() and not (target.is_symlink() or target.is_file()):
        raise InputError(f"{target} exists and is not a file")


def _keep_permissions(earlier: Path, new: Path) -> None:
    with contextlib.suppress(OSError):
        if stat.S_ISREG((before := earlier.lstat()).st_mode):
            new.chmod(before.st_mode & 0o777)
            os.chown(new, -1, before.st_gid)
            os.chown(new, before.st_uid, -1)


def _undo(folder: Path, changes: Sequence[_Change]) -> None:
    """It can be repeated, and leaves alone a file that somebody has put there since."""
    old = folder / COMMIT / _OLD
    for name, had_file, sha256 in reversed(changes):
        is_vacated = not had_file or os.path.lexists(old / name)
        if is_vacated and (folder / name).is_file() and sha256_of(folder / name) == sha256:
            (folder / name).unlink()
    for name, _, _ in changes:
        if os.path.lexists(old / name) and not os.path.lexists(folder / name):
            _move(old / name, folder / name)
    _end(folder, changes)


def _end(folder: Path, changes: Sequence[_Change]) -> None:
    subfolders = {above for change in changes for above in Path(change.name).parents}
    flush([folder / subfolder for subfolder in subfolders])
    (folder / COMMIT / _JOURNAL).unlink()
    with contextlib.suppress(OSError):  # The step has ended, so nothing here may undo it.
        flush([folder / COMMIT])
    for subfolder in sorted(subfolders - {Path()}, reverse=True):
        with contextlib.suppress(OSError):  # Only those that are now empty.
            (folder / subfolder).rmdir()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        part = target.with_name(".boxforge-part")  # A subfolder is on another file system.
        try:
            part.unlink(missing_ok=True)
            shutil.copy2(source, part, follow_symlinks=False)
            flush([part])
            part.replace(target)
        finally:
            part.unlink(missing_ok=True)
        source.unlink()


def _read_journal(folder: Path) -> list[_Change]:
    record = folder / COMMIT
    try:
        journal = json.loads((record / _JOURNAL).read_bytes())
        changes = [_Change(*change) for change in journal["changes"]]
        # A folder that came from elsewhere must not lead us out of it, through links or names.
        roots = [(record, _OLD)]
        if journal["inode"] != record.stat().st_ino:
            roots.append((folder, ""))
        if journal["format"] == _JOURNAL_FORMAT and all(
            ".." not in Path(change.name).parts
            and real_path((root / below / change.name).parent).is_relative_to(real_path(root))
            for change in changes
            for root, below in roots
        ):
            return changes
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InputError(
        f"a run was killed as it wrote {folder}, and its journal cannot be used: "
        f"take what you need from {record}, and remove it"
    )
