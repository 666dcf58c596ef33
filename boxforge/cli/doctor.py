"""The `doctor` command."""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Option

from boxforge.cli.display import progress_bar, say, show_sections
from boxforge.errors import MissingCapabilityError


def doctor(
    self_test: Annotated[
        bool, Option("--self-test", help="Also build, run and verify the sample on the GPU.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
    timeout: Annotated[
        int, Option(min=1, max=3600, metavar="SECONDS", help="How long a probe may take.")
    ] = 30,
) -> None:
    """Report the GPU, CUDA, TensorRT and the plugin's state, and how to fix each problem."""
    from boxforge.doctor import examine

    report = examine(timeout)
    record: dict[str, Any] = report.to_dict() | {"self_test": None}
    if not as_json:
        show_sections(report.sections())
        sys.stdout.flush()  # A fault in the self-test can end the process.
    failures = [] if report.passed else ["something that is installed is broken or mismatched"]
    success = "nothing that is installed is broken or mismatched"
    if self_test:
        from boxforge.doctor import self_test as testing

        try:
            with progress_bar() as progress:
                checks = testing.self_test(progress)
        except MissingCapabilityError as error:
            if as_json:
                skipped = testing.SelfTestCheck("build", testing.SKIPPED, str(error))
                record |= {"passed": False, "self_test": [asdict(skipped)]}
                say(json.dumps(record, indent=1))
            raise
        if testing.failures_of(checks):
            failures.append("the self-test failed")
        success = "the sample runs through the plugin"
        record |= {"passed": not failures, "self_test": list(map(asdict, checks))}
        if not as_json:
            lines = [f"{check.name} {check.status}: {check.detail}" for check in checks]
            show_sections([("Self-test", lines)])
    if as_json:
        say(json.dumps(record, indent=1))
    else:
        show_sections([("FAIL", failures) if failures else ("PASS", [success])])
    raise typer.Exit(1 if failures else 0)
