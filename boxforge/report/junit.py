"""A report's checks as JUnit XML, which CI services show as test results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from boxforge.report.text import printable


def junit_xml(title: str, report: Mapping[str, Any]) -> bytes:
    """`report` is the content of report.json."""
    checks, title = _every_check(report), printable(title)
    statuses = Counter(check["status"] for check in checks)
    totals = {
        "tests": str(len(checks)),
        "failures": str(statuses["failed"]),
        "errors": "0",
        "time": f"{sum((report.get('seconds') or {}).values()):.3f}",
    }
    root = Element("testsuites", totals, name="boxforge")
    suite = SubElement(root, "testsuite", totals, name=title, skipped=str(statuses["skipped"]))
    names: Counter[str] = Counter()
    for check in checks:
        name = printable(": ".join(filter(None, [check.get("side"), check["name"]])))
        names[name] += 1
        if names[name] > 1:  # Some services keep only one of the cases that share a name.
            name += f" ({names[name]})"
        case = SubElement(suite, "testcase", classname=title, name=name, time="0")
        detail = printable(check.get("detail") or "")
        if check["status"] == "failed":
            lines = [detail, *map(printable, report.get("diagnosis") or ())]
            SubElement(case, "failure", message=detail).text = "\n".join(lines)
        elif check["status"] == "skipped":
            SubElement(case, "skipped", message=detail)
        elif detail:
            SubElement(case, "system-out").text = detail
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _every_check(report: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    checks = list(report.get("checks") or ())
    carried = {check["detail"] for check in checks if check["status"] == "failed"}
    checks += [
        {"name": "other failure", "status": "failed", "detail": failure}
        for failure in report["failures"]
        if failure not in carried
    ]
    # A file without tests is an error to most services.
    return checks or [{"name": "verdict", "status": "passed" if report["passed"] else "failed"}]
