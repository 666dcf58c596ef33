"""What a run of `convert` or `build` may replace in its folder, and where a failed one goes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from boxforge.artifact.folder import (
    CALIBRATION_FILE,
    ENGINE_FILES,
    ENGINE_REPORTS,
    MANIFEST_FILE,
    MODEL_FILE,
    REPORTS,
    Folder,
    files_in,
)
from boxforge.files.basics import real_path
from boxforge.graph.io.provenance import FileKind, check_replaceable, kind_of, why_not_ours
from boxforge.native.plugin import PLUGIN_FILE

FAILED = "failed"
#: The files that are known by their content too. Any other needs its hash in the manifest.
_KINDS = {
    MODEL_FILE: FileKind.MODEL,
    MANIFEST_FILE: FileKind.MANIFEST,
    PLUGIN_FILE: FileKind.PLUGIN,
    CALIBRATION_FILE: FileKind.CALIBRATION,
    **dict(
        zip(REPORTS + ENGINE_REPORTS, [FileKind.JSON_REPORT, FileKind.HTML_REPORT] * 2, strict=True)
    ),
}


@dataclass(frozen=True)
class OutputFolder:
    """As it was at one moment. Another run may write it, so look again under its lock."""

    path: Path
    #: What an earlier run left. None if there is no manifest that can be read.
    earlier: Folder | None

    @classmethod
    def at(cls, path: Path) -> OutputFolder:
        return cls(path, Folder.find(path))

    def recorded_files(self) -> list[str]:
        return self.earlier.recorded_files() if self.earlier else []

    def check_replaceable(self, entries: Iterable[str]) -> None:
        """Their names are common, so they may well be the user's own."""
        subfolders = {name.partition("/")[0] for name in self._hashes if "/" in name}
        for name in entries:
            path = self.path / name
            # Which files a subfolder gets is known, and checked, only when they are written.
            if not (path.is_dir() and (name in subfolders or not files_in(path))):
                check_replaceable(path, _KINDS.get(name), self._hashes.get(name))

    def must_outlive(self, passed: bool, model_passed: bool) -> bool:
        """Whether it holds something that passed, where a run with this outcome failed."""
        if not self.earlier:  # One whose manifest is damaged may have passed.
            return not passed and kind_of(self.path / MANIFEST_FILE) is FileKind.MANIFEST
        if passed or not self.recorded_files():
            return False
        manifest = self.earlier.manifest
        return manifest.passed or (manifest.model_passed and not model_passed)

    def set_aside(self, staging: Path, inputs: Iterable[Path]) -> tuple[Path, list[str]]:
        """Moves a failed run into a subfolder of `staging`, and so of this folder.

        Returns where it will be, and the names to commit. An earlier failed run gives way, unless
        it holds one of `inputs`. Nothing else does.
        """
        written, entries = files_in(staging), list(staging.iterdir())
        read = {above for path in inputs for above in real_path(path).parents}
        names = (FAILED if count == 1 else f"{FAILED}-{count}" for count in itertools.count(1))
        name = next(name for name in names if _takes_a_failed_run(self.path / name, written, read))
        (staging / name).mkdir()
        for entry in entries:
            entry.rename(staging / name / entry.name)
        earlier = set(OutputFolder.at(self.path / name).recorded_files()) - {CALIBRATION_FILE}
        files = [*sorted({*earlier, *written} - {MANIFEST_FILE}), MANIFEST_FILE]
        return self.path / name, [f"{name}/{file}" for file in files]

    def is_ours(self, name: str) -> bool:
        return not why_not_ours(self.path / name, _KINDS.get(name), self._hashes.get(name))

    @property
    def _hashes(self) -> Mapping[str, str]:
        return self.earlier.manifest.files if self.earlier else {}


def _takes_a_failed_run(path: Path, written: Sequence[str], read: Collection[Path]) -> bool:
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_dir() or real_path(path) in read:
        return False
    folder = OutputFolder.at(path)
    has_failed = folder.earlier is not None and not folder.earlier.manifest.passed
    return has_failed and all(map(folder.is_ours, (*written, *ENGINE_FILES.values())))
