"""`polu-export check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from polu_cli import options
from polu_cli.output import print_json, print_table, say

if TYPE_CHECKING:
    from polu_export.package.results import Report


def print_report(report: "Report") -> None:
    from polu_export.api.reports.summary import HEADER, summary_rows

    print_table(HEADER, summary_rows(report))
    for problem in report.problems:
        say(problem)


@click.command("check")
@click.argument("package", metavar="DIR", type=options.PATH)
@click.option("--against", type=options.PATH, help="Compare layer by layer with this checkpoint.")
@click.option("--data", metavar="PATH", help="Also compare on up to 512 of these images.")
@click.option("--file", "files", multiple=True, help=f"Run only these models: {options.FILES}.")
@options.provider
@options.threads
@options.as_json
@click.option("--junit", type=options.PATH, help="Write JUnit XML here.")
@click.option("--html", type=options.PATH, help="Write a self-contained page here.")
@click.option("--latency", is_flag=True, help="Measure latency for the page.")
@options.hints
def command(
    package: Path, as_json: bool, junit: Path | None, html: Path | None, latency: bool, **flags: Any
) -> int:
    """Verify a package on this machine: exit 0 pass, 1 mismatch, 2 could not check."""
    from polu_export.api.check import check
    from polu_export.api.reports import machine
    from polu_export.errors import PoluError

    machine.require_replaceable(junit, html)
    try:
        report = check(package, **options.given(flags))
    except PoluError as error:  # An earlier run's passing report must not be left standing.
        machine.write_failure(error, junit, html)
        if as_json:
            print_json(machine.failure_fields(error))
        raise
    if junit:
        machine.write_junit(junit, report)
    if html:
        from polu_export.api.reports.page import write_page

        write_page(html, package, report, latency, flags["threads"])
    if as_json:
        print_json(machine.report_fields(report))
    else:
        print_report(report)
    return 0 if report.passed else 1
