"""The commands. Each imports the library when it runs, so that --help is quick.

The parameters of `convert`, `rewrite` and `calibrate` are those of pipeline.py, by name.
"""

import logging
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from boxforge import __version__
from boxforge.cli import options
from boxforge.cli.bench import bench
from boxforge.cli.build import build
from boxforge.cli.check_op import check_op
from boxforge.cli.common import command_of, new_app, start_logging
from boxforge.cli.detect import detect
from boxforge.cli.display import progress_bar, say, show_outcome, show_sections, wrote_section
from boxforge.cli.doctor import doctor
from boxforge.cli.engine_flags import BUILDING, TARGET_NAMES, engine_option
from boxforge.cli.export import export
from boxforge.cli.flags import with_flags
from boxforge.cli.new_op import new_op
from boxforge.cli.preprocessing_flags import with_preprocessing_flags
from boxforge.cli.verify import verify
from boxforge.errors import BoxforgeError, InputError

app = new_app(add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"boxforge {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """Get an ONNX detector onto TensorRT, with fused post-processing and checked detections.

    Exit status: 0 done; 1 a check failed; 2 bad input or usage; 3 the machine lacks something.
    """


@command_of(app)
@with_preprocessing_flags
@with_flags(options.REWRITING, options.LOWERING, options.RULES, BUILDING)
def convert(
    context: typer.Context,
    model: options.Model,
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")],
    images: options.Images = None,
    precision: options.Precision = "fp16",
    target: Annotated[
        str,
        engine_option(f"{TARGET_NAMES}. Another machine gets a bundle to finish.", metavar="NAME"),
    ] = "local",
    head: options.Head = None,
    preprocessing: options.Preprocessing = None,
    dump: options.Dump = None,
    max_drop: options.MaxDrop = None,
    labels: options.Labels = None,
    tolerance: options.Tolerance = None,
    layers: options.Layers = False,
    force: options.Force = False,
) -> None:
    """Rewrite a model, build its engine, and check its detections against the original's."""
    from boxforge.commands import api as pipeline

    with progress_bar() as progress:
        result = pipeline.convert(**context.params, progress=progress, build_progress=progress)
    show_sections([*result.sections(), wrote_section(output, result.folder)])
    show_outcome(result.failures, bool(result.verdict.rules))
    raise typer.Exit(0 if result.passed else 1)


@command_of(app)
@with_preprocessing_flags
@with_flags(options.REWRITING, options.LOWERING, options.RULES)
def rewrite(
    context: typer.Context,
    model: options.Model,
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file to write.")],
    precision: options.Precision = "fp32",
    head: options.Head = None,
    preprocessing: options.Preprocessing = None,
    dump: options.Dump = None,
    max_drop: options.MaxDrop = None,
    val_images: options.ValImages = None,
    force: options.Force = False,
) -> None:
    """Replace a model's decode and NMS with one op."""
    from boxforge.commands import api as pipeline

    with progress_bar() as progress:
        result = pipeline.rewrite(**context.params, progress=progress)
    show_sections([*result.sections(), ("Wrote", [str(result.output)]), ("FAIL", result.failures)])
    raise typer.Exit(0 if result.passed else 1)


@command_of(app)
@with_preprocessing_flags
@with_flags(options.LOWERING)
def calibrate(
    context: typer.Context,
    model: options.Model,
    images: Annotated[Path, Option(help="Images like those in use, or .npy or .npz tensors.")],
    output: Annotated[Path, Option("--output", "-o", help="The cache to write.")],
    head: options.Head = None,
    preprocessing: options.Preprocessing = None,
    max_drop: options.MaxDrop = None,
    val_images: options.ValImages = None,
    force: options.Force = False,
) -> None:
    """Make a calibration cache, for `convert --calibration` on any machine."""
    from boxforge.commands import api as pipeline
    from boxforge.results import preprocessing_section

    with progress_bar() as progress:
        result = pipeline.calibrate(**context.params, progress=progress)
    sections = [preprocessing_section(result.preprocessing), *result.precision_sections()]
    show_sections([*sections, ("Wrote", [str(result.output)]), ("FAIL", result.failures)])
    raise typer.Exit(0 if result.passed else 1)


@command_of(app)
def inspect(
    model: options.Model,
    head: options.Head = None,
    dump: options.Dump = None,
    force: options.Force = False,
) -> None:
    """Explain what boxforge recognises in a model, where it would cut, and what it would leave."""
    from boxforge.commands import inspection

    show_sections(inspection.inspect(model, head=head, dump=dump, force=force))


for _command in (build, verify, detect, bench, doctor, new_op, check_op):
    command_of(app)(_command)
app.add_typer(export, name="export")


@command_of(app, "build-plugin")
def build_plugin(
    output: Annotated[Path, Option("--output", "-o", help="The shared library to write.")],
    architectures: Annotated[
        list[int] | None,
        Option("--arch", min=75, help="87 for sm_87; repeatable. Default: this GPU, else all."),
    ] = None,
    force: options.Force = False,
) -> None:
    """Compile the TensorRT plugin, with headers from the system or TENSORRT_ROOT."""
    from boxforge.feeding.input_files import settings_files
    from boxforge.files.writing import write_atomically
    from boxforge.graph.io.provenance import Kind, check_named_output
    from boxforge.native import plugin
    from boxforge.ops.registry import user_ops

    check_named_output(output, Kind.PLUGIN, settings_files(), force)
    ops = user_ops()
    library = plugin.build_plugin(architectures or (), list(ops.values()))
    write_atomically(output, library.read_bytes())
    show_sections([("Your ops", list(ops)), ("Wrote", [str(output)])])


def main(arguments: Sequence[str] | None = None) -> None:
    start_logging()
    if threading.current_thread() is threading.main_thread():
        # As after Ctrl-C, the builder is stopped and unfinished outputs are removed.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        app(args=arguments, prog_name="boxforge")
    except (BoxforgeError, OSError) as error:
        logging.getLogger(__name__).debug("where it failed:", exc_info=True)
        say(f"error: {error}", sys.stderr)
        sys.exit(getattr(error, "exit_status", InputError.exit_status))
