"""JSON and JUnit XML, and the guard on where reports are written."""

import html
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import SubElement

import msgspec

from polu_export.errors import MismatchError, PoluError, explained
from polu_export.package.results import FileResult, Report
from polu_export.runtime.release import Comparison
from polu_export.util.files import write_text
from polu_export.util.text import printable

MARK = "<!-- polu-export report -->"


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


def failure_fields(error: PoluError, environment: dict[str, str]) -> dict[str, Any]:
    return {"passed": False, "problems": [str(error)], "files": [], "environment": environment}


def require_replaceable(*paths: Path | None) -> None:
    """A report replaces an earlier report, and nothing else."""
    for path in paths:
        if path and path.exists():
            with explained(f"cannot write {path}"), path.open("rb") as file:
                head = file.read(200)
            if head and MARK.encode() not in head:
                raise PoluError(f"will not overwrite {path}, which is not one of our reports")


def write_junit(path: Path, report: Report) -> None:
    facts = {"against": report.reference, "provider": report.provider} | report.environment
    suite = _suite(facts | {f"{file.name} sha256": str(file.sha256) for file in report.files})
    for file in report.files:
        _case(suite, file.name, file.seconds, "failure", file.problem, _details(file))
    for name, reason in report.skipped.items():
        _case(suite, name, 0, "skipped", reason)
    _write(path, suite)


def write_comparison(path: Path, found: Comparison, facts: dict[str, str]) -> None:
    suite = _suite(facts)
    for each in (found.overall, *found.classes):
        whole = each is found.overall
        lost = [c for c in found.changed if c.effect == "lost"] if whole and each.worse else []
        details = [f"{c.image} is {c.label}; was {c.old}, now {c.new}" for c in lost[:100]]
        name = "all classes" if whole else f"class {each.name}"
        _case(suite, name, 0, "failure", each.describe() if each.worse else None, details, "eval")
    _write(path, suite)


def write_failure(
    error: PoluError,
    seconds: float,
    environment: dict[str, str],
    junit: Path | None,
    page: Path | None,
) -> None:
    """Reports for a check that stopped before it compared any numbers."""
    if junit:
        kind = "failure" if isinstance(error, MismatchError) else "error"
        _case(suite := _suite(environment), "package", seconds, kind, str(error))
        _write(junit, suite)
    if page:
        lines = [str(error), *(f"{name}: {value}" for name, value in environment.items())]
        body = "".join(f"<p>{html.escape(printable(line))}</p>" for line in lines)
        head = f'<!doctype html>{MARK}<meta charset="utf-8"><title>Not verified</title>'
        write_text(page, f"{head}<h1>Not verified</h1>{body}")


def _details(file: FileResult) -> list[str]:
    wrong = [layer for layer in file.layers if not layer.passed]
    return [result.problem for result in file.logits if result.problem] + [
        f"layer {x.name}: error {x.error:.2g} in channel {x.channel}, limit {x.limit:.2g}"
        for x in wrong
    ]


def _suite(facts: dict[str, str]) -> ElementTree.Element:
    suite = ElementTree.Element("testsuite", name="polu-export")
    properties = SubElement(suite, "properties")
    for name, value in facts.items():
        SubElement(properties, "property", name=printable(name), value=printable(value))
    return suite


def _case(
    suite: ElementTree.Element,
    name: str,
    seconds: float,
    kind: str,
    message: str | None,
    details: list[str] | None = None,
    group: str = "parity",
) -> None:
    case = SubElement(
        suite, "testcase", classname=group, name=printable(name), time=f"{seconds:.3f}"
    )
    if message:
        text = "\n".join(map(printable, dict.fromkeys([message, *(details or ())])))
        SubElement(case, kind, message=printable(message)).text = text


def _write(path: Path, suite: ElementTree.Element) -> None:
    cases = suite.findall("testcase")
    suite.set("tests", str(len(cases)))
    for count, kind in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(count, str(len(suite.findall(f"testcase/{kind}"))))
    suite.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
    (suites := ElementTree.Element("testsuites")).append(suite)
    ElementTree.indent(suites)
    write_text(path, f"{MARK}\n{ElementTree.tostring(suites, encoding='unicode')}\n")
