"""Where results go: whole or not at all, and never over an input or a label."""

from __future__ import annotations

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from boxforge.detecting.json_formats import KIND
from boxforge.disk.basics import real_path
from boxforge.errors import InputError, NoSpaceError
from boxforge.evaluation.dataset import labels_beside, looks_like_yaml
from boxforge.evaluation.pairing import absolute
from boxforge.evaluation.text_files import read_start
from boxforge.files import check_output, staged, staged_file

_COCO_KEY = re.compile(r'"(annotations|categories|images|info|licenses)"\s*:')


def check_targets(targets: Sequence[Path], inputs: Iterable[Path]) -> None:
    """As `check_output`, in linear time, and with no two targets in each other's way."""
    read = {_identity(path) for path in inputs if path.is_file()}
    folders = {folder: real_path(folder) for folder in {target.parent for target in targets}}
    for folder in folders:
        check_output(folder, is_folder=True)
    taken = {above for folder in folders.values() for above in (folder, *folder.parents)}
    for target in targets:
        if target.exists():
            check_output(target, [target] if _identity(target) in read else [])
        if (real := folders[target.parent] / target.name) in taken:
            raise InputError(f"two of the outputs need the name {target}: choose another output")
        taken.add(real)


def check_is_no_label_file(path: Path) -> None:
    """For the file that JSON would replace."""
    if path.is_file() and (start := read_start(path)) and KIND not in start[:40]:
        is_json = start.startswith(("{", "["))
        is_text = path.suffix.lower() == ".txt" or looks_like_yaml(start)
        if (start.startswith("{") and _COCO_KEY.search(start)) or (is_text and not is_json):
            raise _holds_labels(path)


def check_are_no_label_files(
    targets: Iterable[Path], line: re.Pattern[str], images: Iterable[Path]
) -> None:
    """A text file is replaced only if it starts with a `line` of detections."""
    starts = {path: read_start(path).splitlines()[:1] for path in targets if path.is_file()}
    for path, start in starts.items():
        if start and not line.fullmatch(start[0].strip()):
            raise _holds_labels(path)
    # Where a data set keeps its labels, an empty file says that the image has no objects.
    if starts and not any(starts.values()):
        homes = {absolute(image).parent for image in images}
        kept = {labels.resolve() for one in homes if (labels := labels_beside(one)) != one}
        if empty := next((one for one in starts if one.parent.resolve() in kept), None):
            raise _holds_labels(empty)


@contextlib.contextmanager
def staged_tree(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """As `staged`, for names with folders in them."""
    below = {Path(name).parent for name in names}
    with staged(folder, names) as staging:
        for one in below:
            (staging / one).mkdir(parents=True, exist_ok=True)
        yield staging


@contextlib.contextmanager
def staged_text(output: Path | TextIO) -> Iterator[TextIO]:
    """A stream too gets nothing unless all goes well."""
    if isinstance(output, Path):
        with staged_file(output) as new, new.open("w", encoding="utf-8") as file:
            yield file
    else:
        with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
            yield spool
            spool.seek(0)
            with NoSpaceError.naming("the detections"):
                shutil.copyfileobj(spool, output)
                if hasattr(output, "flush"):
                    output.flush()


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _holds_labels(path: Path) -> InputError:
    return InputError(
        f"{path} may hold labels, as it holds no detections, and would be overwritten: "
        "choose another output"
    )
