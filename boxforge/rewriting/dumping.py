"""The folder of --dump, which gets the graph after each pass that changes it."""

from __future__ import annotations

import re

from boxforge.files.writing import check_output
from boxforge.graph.io.provenance import FileKind, check_named_output
from boxforge.graph.io.saving import write_model
from boxforge.models import model_files
from boxforge.rewriting.options import RewriteOptions
from boxforge.rewriting.passes import PASSES, Draft

#: The numbers depend on which passes change the graph, which only the work tells.
_FILE_NAME = re.compile(rf"[0-9]+_({'|'.join(step.name for step in PASSES)})\.onnx")


def check_dump(options: RewriteOptions) -> None:
    if options.dump:
        check_output(options.dump, is_folder=True)
        for path in sorted(options.dump.glob("*.onnx")):
            if _FILE_NAME.fullmatch(path.name):
                check_named_output(path, FileKind.MODEL, force=options.force)


def dump(draft: Draft) -> None:
    if folder := draft.options.dump:
        path = folder / f"{len(draft.changed_by)}_{draft.changed_by[-1]}.onnx"
        inputs, force = [*draft.options.files, *model_files(draft.source)], draft.options.force
        check_named_output(path, FileKind.MODEL, inputs, force)
        write_model(draft.model, path, inputs, force)
