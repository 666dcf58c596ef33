"""Class names as a file in which line N is class N, whatever the names hold."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

LABELS_FILE = "labels.txt"
#: Controls, halves of surrogate pairs, and line and paragraph separators.
_BREAKING = ("Cc", "Cs", "Zl", "Zp")
#: DeepStream copies a label into 128 bytes, and would cut a character in two.
_NVINFER_BYTES = 127


def labels_file(classes: Sequence[str], for_nvinfer: bool = False) -> tuple[bytes, list[str]]:
    """The file, and a warning if a name had to change."""
    labels = [_label(name, for_nvinfer) or str(index) for index, name in enumerate(classes)]
    changes = [f"{a!r} as {b!r}" for a, b in zip(classes, labels, strict=True) if a != b]
    more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
    warning = f"{LABELS_FILE} cannot hold every name as it is. It has {', '.join(changes[:3])}"
    return "".join(f"{label}\n" for label in labels).encode(), [warning + more] if changes else []


def _label(name: str, for_nvinfer: bool) -> str:
    label = "".join(" " if unicodedata.category(char) in _BREAKING else char for char in name)
    if for_nvinfer:  # It ends a name at a semicolon.
        label = label.replace(";", ",").encode()[:_NVINFER_BYTES].decode(errors="ignore")
    return label.strip()
