"""JSON and JUnit XML, and the guard on where reports are written."""

import html
import json
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec

from polu_export.errors import MismatchError, PoluError, explained
from polu_export.package.results import Report
from polu_export.util.files import write_text
from polu_export.util.text import printable

MARK = "<!-- polu-export report -->"


def to_json(value: object) -> str:
    """ASCII only, with null for a figure that is not finite."""
    text = json.dumps(msgspec.to_builtins(value, enc_hook=str))
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2)


def report_fields(report: Report) -> dict[str, Any]:
    files = [
        {
            "passed": not file.problem,
            "first_wrong_layer": file.first_fault and file.first_fault.name,
            **msgspec.structs.asdict(file),
        }
        for file in report.files
    ]
    verdict = {"passed": report.passed, "problems": report.problems}
    return verdict | msgspec.structs.asdict(report) | {"files": files}


def failure_fields(error: PoluError) -> dict[str, Any]:
    return {"passed": False, "problems": [str(error)], "files": []}


def require_replaceable(*paths: Path | None) -> None:
    """A report replaces an earlier report, and nothing else."""
    for path in paths:
        if path and path.exists():
            with explained(f"cannot write {path}"), path.open("rb") as file:
                head = file.read(200)
            if head and MARK.encode() not in head:
                raise PoluError(f"will not overwrite {path}, which is not one of our reports")


def write_junit(path: Path, report: Report) -> None:
    _write_cases(path, {file.name: file.problem for file in report.files}, "failure")


def write_failure(error: PoluError, junit: Path | None, page: Path | None) -> None:
    """Reports for a check that stopped before it compared anything."""
    if junit:
        kind = "failure" if isinstance(error, MismatchError) else "error"
        _write_cases(junit, {"package": str(error)}, kind)
    if page:
        body = f"<h1>Not verified</h1><p>{html.escape(printable(str(error)))}</p>"
        write_text(
            page, f'<!doctype html>{MARK}<meta charset="utf-8"><title>Not verified</title>{body}'
        )


def _write_cases(path: Path, problems: dict[str, str | None], kind: str) -> None:
    counts = {"tests": len(problems), "failures": 0, "errors": 0}
    counts[f"{kind}s"] = sum(map(bool, problems.values()))
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", {key: str(count) for key, count in counts.items()}, name="polu-export"
    )
    for name, problem in problems.items():
        case = ElementTree.SubElement(suite, "testcase", classname="parity", name=name)
        if problem:
            ElementTree.SubElement(case, kind, message=printable(problem))
    ElementTree.indent(suites)
    write_text(path, f"{MARK}\n{ElementTree.tostring(suites, encoding='unicode')}\n")
