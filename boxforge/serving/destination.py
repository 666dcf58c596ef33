"""A folder that an export shares with the user. A record tells our files from theirs."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boxforge.errors import MALFORMED, InputError
from boxforge.files.writing import check_output, recover, sha256_of, staged
from boxforge.graph.io.provenance import has_hash

RECORD_FILE = "boxforge-export.json"
RECORD_FORMAT = 1

#: The bytes to write, or the file to copy.
Content = bytes | Path


@dataclass(frozen=True)
class Destination:
    folder: Path
    #: The hash of each file as an export wrote it.
    hashes: Mapping[str, str] = field(default_factory=dict)
    #: What the last export noted of its model. None if there was none.
    facts: Mapping[str, Any] | None = None
    #: Whether files that are not ours are replaced too.
    force: bool = False

    @classmethod
    def at(cls, folder: Path, force: bool = False) -> Destination:
        recover(folder)
        file = folder / RECORD_FILE
        if not file.is_file():
            return cls(folder, force=force)
        try:
            record = json.loads(file.read_bytes())
            if record["format"] <= RECORD_FORMAT:
                return cls(folder, dict(record["files"]), dict(record["model"]), force)
        except MALFORMED:
            if force:
                return cls(folder, force=force)
            raise InputError(
                f"{file} is damaged: export to another place, or give --force"
            ) from None
        raise InputError(f"{file} has format {record['format']}: it needs a newer boxforge")

    def owns(self, name: str) -> bool:
        path = self.folder / name
        return not path.is_symlink() and has_hash(path, self.hashes.get(name))

    def refuse_to_strand(self, engine: str) -> None:
        """For an export with no engine, whose config might not fit the one that is there."""
        if (self.folder / engine).exists():
            raise InputError(
                f"{self.folder / engine} exists, and there is no engine to replace it with: "
                "build one first, or export to another place"
            )

    def write(
        self, files: Mapping[str, Content], facts: Mapping[str, Any], stale: Iterable[str] = ()
    ) -> None:
        """Writes all or nothing. Those of `stale` that are still as we wrote them are removed."""
        check_output(self.folder, is_folder=True)
        hashes, changed = dict(self.hashes), list[str]()
        for name, content in files.items():
            path, digest = self.folder / name, sha256(content)
            check_output(path)
            if path.is_file() and sha256(path) == digest:
                continue
            if (path.exists() or path.is_symlink()) and not (self.force or self.owns(name)):
                why = "was changed since the last export" if name in hashes else "is not ours"
                raise InputError(f"{path} {why}: move it, export elsewhere, or give --force")
            hashes[name] = digest
            changed.append(name)
        removed = [name for name in stale if name not in files and self.owns(name)]
        kept = {name: digest for name, digest in hashes.items() if name not in removed}
        record = {"format": RECORD_FORMAT, "files": kept, "model": dict(facts)}

        with staged(
            self.folder, [*changed, *removed, RECORD_FILE], self._check_is_as_read
        ) as staging:
            for name in changed:
                (staging / name).parent.mkdir(exist_ok=True)
                if isinstance(content := files[name], Path):
                    shutil.copyfile(content, staging / name)
                else:
                    (staging / name).write_bytes(content)
            (staging / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")

    def _check_is_as_read(self) -> None:
        if self.at(self.folder, self.force) != self:
            raise InputError(f"another export wrote {self.folder} meanwhile: export again")


def sha256(content: Content) -> str:
    return sha256_of(content) if isinstance(content, Path) else hashlib.sha256(content).hexdigest()
