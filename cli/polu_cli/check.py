"""`polu-export check`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from polu_cli import options, process
from polu_cli.output import print_json, print_table, say
from polu_export.api.options import CheckOptions, FileChoice
from polu_export.data.options import DataOptions
from polu_export.errors import PoluError, explained
from polu_export.frontend.hints import Hints
from polu_export.runtime.options import RunOptions

if TYPE_CHECKING:
    from polu_export.package.results import Report


def print_report(report: "Report") -> None:
    from polu_export.api.reports.summary import HEADER, summary_rows
    from polu_export.runtime.backends import has_float32

    print_table(HEADER, summary_rows(report))
    if not has_float32(report.provider):
        say(
            f"{report.provider} has no true float32, so it was held to a share of the outputs "
            "and, with --data, to their accuracy. The layers were tested on the CPU."
        )
    for name, reason in report.skipped.items():
        say(f"{name} matches its checksum but was not run: {reason}.")
    for problem in report.problems:
        say(problem)


@click.command("check")
@click.argument("package", metavar="DIR|FILE", type=options.PATH)
@click.option("--against", metavar="MODEL", help="Compare layer by layer with this source.")
@options.of(CheckOptions, DataOptions, FileChoice, RunOptions)
@options.as_json
@click.option("--junit", type=options.PATH, help="Write JUnit XML here.")
@click.option("--html", type=options.PATH, help="Write a self-contained page here.")
@click.option("--latency", is_flag=True, help="Measure latency for the page.")
@options.of(Hints)
def command(
    package: Path, as_json: bool, junit: Path | None, html: Path | None, latency: bool, **flags: Any
) -> int:
    """Verify a package or another tool's ONNX file: exit 0 pass, 1 mismatch, 2 could not check."""
    process.limit_torch(flags["threads"])
    from polu_export.api.check import check
    from polu_export.api.environment import environment
    from polu_export.api.reports import machine

    machine.require_replaceable(junit, html)
    start = time.perf_counter()
    try:
        with explained("cannot check"):
            report = check(package, **options.given(flags))
    except PoluError as error:  # An earlier run's passing report must not be left standing.
        machine.write_failure(error, time.perf_counter() - start, environment(), junit, html)
        if as_json:
            print_json(machine.failure_fields(error, environment()))
        raise
    if junit:
        machine.write_junit(junit, report)
    if html:
        from polu_export.api.reports.page import write_page

        write_page(html, package, report, latency, flags["threads"])
    if as_json:
        print_json(machine.report_fields(report))
    else:
        facts = report.environment
        say(f"Against {facts.get('reference', report.reference)}, on {facts['cpu']}:")
        print_report(report)
    return 0 if report.passed else 1
