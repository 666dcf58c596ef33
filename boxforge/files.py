"""Writing outputs whole or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from boxforge.errors import InputError

StrPath = str | os.PathLike[str]


def check_output(path: Path, inputs: Iterable[Path] = (), is_folder: bool = False) -> None:
    """Fails now, rather than after the work, if `path` cannot or must not be written."""
    if path.exists() and not (path.is_dir() if is_folder else path.is_file()):
        raise InputError(f"{path} exists and is not a {'folder' if is_folder else 'file'}")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input, and would be overwritten: choose another output")
    folder = _nearest_existing(path if is_folder else path.parent)
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: {folder} is not a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {folder} is not writable")


def check_outputs(paths: Sequence[Path], inputs: Callable[[], Iterable[Path]]) -> None:
    for index, path in enumerate(paths):
        if path.resolve() in [one.resolve() for one in paths[:index]]:
            raise InputError(f"{path} is named for two outputs")
        check_output(path, inputs())


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    with staged(path.parent, [path.name]) as staging:
        (staging / path.name).write_bytes(content)


@contextlib.contextmanager
def staged(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """A scratch folder whose files move into `folder`, in the order of `names`, if all goes well.

    Those of `names` that were not written are removed from `folder`, as they would be stale.
    Any other file there is left alone. `names` is read at the end, and may lead into subfolders.
    """
    staging = _nearest_existing(folder) / f".boxforge-{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        yield staging
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            if (staging / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(folder / name)
            else:
                _remove(folder, Path(name))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _remove(folder: Path, name: Path) -> None:
    """With the subfolders that this leaves empty."""
    (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        for subfolder in list(name.parents)[:-1]:
            (folder / subfolder).rmdir()


def _nearest_existing(path: Path) -> Path:
    return next(one for one in (path.absolute(), *path.absolute().parents) if one.exists())
