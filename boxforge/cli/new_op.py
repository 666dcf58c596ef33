"""The `new-op` command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from boxforge.cli import options
from boxforge.cli.display import show_sections


def new_op(
    name: Annotated[Path, Argument(help="The folder to write. The op is named after it.")],
    force: options.Force = False,
) -> None:
    """Write a working op to edit into your own: its declaration, rule and CUDA kernel."""
    from boxforge.op_checks import scaffold

    op_name = scaffold.new_op(name, force=force)
    folder = shlex.quote(f"./{name}" if str(name).startswith("-") else str(name))
    steps = [
        "Edit the reference and the rules in op.py, and the kernel in kernel.cu. Then:",
        f"boxforge check-op {folder}",
        f"boxforge convert model.onnx --images some/images --ops {folder} -o out",
        f"boxforge build-plugin --ops {folder} -o libboxforge_plugin.so",
    ]
    show_sections(
        [
            ("Op", [f"{op_name}: for now, a ReLU fused with the residual sum after it"]),
            ("Wrote", [str(name / file) for file in scaffold.FILES]),
            ("Next", steps),
        ]
    )
