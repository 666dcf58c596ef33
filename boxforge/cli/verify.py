"""The command `verify`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from boxforge.cli import options
from boxforge.cli.display import progress_bar, show_outcome, show_sections
from boxforge.cli.preprocessing_flags import with_preprocessing_flags

_FILES = "Files to write"


def _file(flag: str, text: str) -> typer.models.OptionInfo:
    return Option(flag, metavar="FILE", help=text, rich_help_panel=_FILES)


@with_preprocessing_flags
def verify(
    original: Annotated[
        Path, Argument(help="The reference: a model, an engine, or saved results.")
    ],
    converted: Annotated[
        Path | None, Argument(help="What to compare with it: any of those.")
    ] = None,
    images: options.Images = None,
    preprocessing: options.Preprocessing = None,
    json_file: Annotated[Path | None, _file("--json", "The report, for programs.")] = None,
    labels: options.Labels = None,
    tolerance: options.Tolerance = None,
    layers: options.Layers = False,
    runner: Annotated[
        str, Option(metavar="both|function|native", help="How a converted model's op runs.")
    ] = "both",
    sizes: Annotated[
        list[str] | None,
        Option("--size", metavar="N|WxH", help="Also try a dynamic model at this; repeatable."),
    ] = None,
    head: options.Head = None,
    html: Annotated[Path | None, _file("--html", "The report, to look at.")] = None,
    junit: Annotated[Path | None, _file("--junit", "The checks as JUnit XML.")] = None,
    save_reference: Annotated[
        Path | None, _file("--save-reference", "The reference's results, for another machine.")
    ] = None,
    save_results: Annotated[
        Path | None, _file("--save-results", "Those of the second side, or of the only one.")
    ] = None,
    force: options.Force = False,
) -> None:
    """Check that two sides give the same detections, and say where they do not."""
    from boxforge.commands.convert_folder import json_bytes
    from boxforge.files.writing import check_outputs, write_atomically
    from boxforge.graph.io.provenance import Kind, check_named_output
    from boxforge.report import html_page, junit_xml
    from boxforge.results import preprocessing_section, verdict_sections
    from boxforge.verify import Settings, verify_files
    from boxforge.verify.files import all_inputs

    settings = Settings.checked(tolerance, layers, sizes, runner, save_reference, save_results)
    sides = list(filter(None, [original, converted]))
    outputs = [
        (json_file, Kind.JSON_REPORT),
        (html, Kind.HTML_REPORT),
        (junit, Kind.JUNIT_REPORT),
        (save_reference, Kind.SAVED_RESULTS),
        (save_results, Kind.SAVED_RESULTS),
    ]
    written = [path for path, _ in outputs if path]
    check_outputs(written, lambda: all_inputs(sides, images, labels, head, preprocessing))
    for path, kind in outputs:
        if path:
            check_named_output(path, kind, force=force)
    with progress_bar() as progress:
        resolved, verdict = verify_files(
            original, converted, images, preprocessing, progress, labels, head, settings
        )
    rules = [verdict.rules.describe()] if verdict.rules else []
    sections = [preprocessing_section(resolved), ("Rules", rules), *verdict_sections(verdict)]
    report, title = verdict.to_json(), " against ".join(one.name for one in reversed(sides))
    contents = {}  # All are made before any is written, so that they tell of the same run.
    if json_file:
        contents[json_file] = json_bytes(report)
    if html:
        contents[html] = html_page(title, verdict, sections, report).encode(errors="replace")
    if junit:
        contents[junit] = junit_xml(title, report)
    for path, content in contents.items():
        write_atomically(path, content)
    show_sections([*sections, ("Wrote", list(map(str, written)))])
    if converted or not verdict.passed:
        show_outcome(verdict.failures, bool(verdict.rules))
    raise typer.Exit(0 if verdict.passed else 1)
