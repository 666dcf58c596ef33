"""The folder of --dump, which gets the graph after each pass."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx

from boxforge.files.writing import check_output
from boxforge.graph.io.provenance import Kind, check_named_output
from boxforge.graph.io.saving import write_model
from boxforge.graph_rewrite.prepare import AfterPass

#: Their numbers depend on which of them change the graph, which only the work tells.
PASSES = (
    "widen_fp16", "dequantise", "lower_foreign_nms", "head_spec", "replace_tail",
    "replace_overlaps", "user_rules", "fold_branches", "cascade_pools", "float_biases", "to_fp16",
    "to_int8",
)  # fmt: skip
_FILE_NAME = re.compile(rf"[0-9]+_({'|'.join(PASSES)})\.onnx")


@dataclass(frozen=True)
class Dump:
    folder: Path
    force: bool = False

    @classmethod
    def checked(cls, folder: Path, force: bool) -> Dump:
        check_output(folder, is_folder=True)
        for path in sorted(folder.glob("*.onnx")):
            if _FILE_NAME.fullmatch(path.name):
                check_named_output(path, Kind.MODEL, force=force)
        return cls(folder, force)

    def write(self, number: int, name: str, model: onnx.ModelProto, inputs: list[Path]) -> None:
        path = self.folder / f"{number}_{name}.onnx"
        check_named_output(path, Kind.MODEL, inputs, self.force)
        write_model(model, path, inputs, self.force)


def saver(dump: Dump | None, inputs: Iterable[Path]) -> AfterPass:
    """It logs each pass, and writes its graph if there is a `dump`."""
    numbers, read = itertools.count(1), list(inputs) if dump else []

    def save(name: str, model: onnx.ModelProto) -> None:
        logging.getLogger(__name__).debug("after %s: %d nodes", name, len(model.graph.node))
        if dump:
            dump.write(next(numbers), name, model, read)

    return save
