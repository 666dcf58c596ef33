"""A commit in two steps, for a run that knows only under the folder's lock what it will replace."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from boxforge.errors import NoSpaceError
from boxforge.files.basics import locked, real_path
from boxforge.files.commit import NEW, check_has_no_record, commit, recover_while_locked
from boxforge.files.scratch import scratch_in


@contextlib.contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system. `folder` itself is not made yet."""
    real = real_path(folder)
    nearest = next(path for path in (real, *real.parents) if os.path.lexists(path))
    with NoSpaceError.naming(folder), scratch_in(nearest) as scratch:
        (scratch / NEW).mkdir()
        yield scratch / NEW


@contextlib.contextmanager
def committing(staging: Path, folder: Path) -> Iterator[Callable[[Sequence[str]], None]]:
    """Locks `folder`, and gives the function that moves the named files in, all or none.

    A name that was not written is removed from `folder`. The last name is the first to go and the
    last to appear.
    """
    real = real_path(folder)
    real.mkdir(parents=True, exist_ok=True)
    with locked(real):
        recover_while_locked(real)
        check_has_no_record(real)
        yield partial(commit, staging.parent, real)
