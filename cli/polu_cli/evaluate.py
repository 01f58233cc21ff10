"""`polu-export eval`."""

from typing import TYPE_CHECKING, Any

import click

from polu_cli import options, process
from polu_cli.output import print_json, print_table, say, warn
from polu_export.api.options import EvalOptions
from polu_export.data.options import DataOptions
from polu_export.frontend.hints import Hints
from polu_export.runtime.options import RunOptions

if TYPE_CHECKING:
    from polu_export.runtime.evaluation import Evaluation
    from polu_export.runtime.release import Comparison

_SHOWN = 20


@click.command("eval")
@click.argument("source", metavar="MODEL|DIR")
@click.option("--data", metavar="PATH", required=True, help="Labelled images; their test split.")
@click.option("--against", metavar="OLD", help="Exit with 1 if it is worse than this model.")
@options.as_json
@click.option("--html", type=options.PATH, help="Write a self-contained page here.")
@click.option("--junit", type=options.PATH, help="With --against, write JUnit XML here.")
@options.of(EvalOptions, DataOptions, RunOptions, Hints)
def command(source: str, data: str, as_json: bool, **flags: Any) -> int:
    """What a checkpoint or a package gets wrong, and whether it is worse than another."""
    process.limit_torch(flags["threads"])
    from polu_export.api.evaluate import evaluate

    result = evaluate(source, data, describe=warn if as_json else say, **options.given(flags))
    if as_json:
        print_json(result)
    else:
        _print_evaluation(result)
        if result.against:
            _print_comparison(result.against)
    return int(bool(result.against and not result.against.passed))


def _print_evaluation(result: "Evaluation") -> None:
    from polu_export.api.reports.evaluation import CLASS_HEADER, class_rows, headline, trust

    say(headline(result))
    rows = class_rows(result)
    print_table(CLASS_HEADER, rows[:_SHOWN])
    if rows[_SHOWN:]:
        say(f"The other {len(rows) - _SHOWN} classes are in --json and --html.")
    if pairs := [f"{c.label} as {c.taken_for} ({c.images})" for c in result.confusions[:5]]:
        say(f"Commonest mistakes: {'; '.join(pairs)}.")
    say(trust(result))


def _print_comparison(found: "Comparison") -> None:
    say()
    say(f"Against the old model: {found.overall.describe()}.")
    moved = sorted(
        (d for d in found.classes if d.gained or d.lost), key=lambda d: (not d.worse, d.difference)
    )
    for each in moved[:_SHOWN]:
        say(f"{each.name}: {each.describe()}{', which is beyond chance' * each.worse}")
    for change in found.changed[:_SHOWN]:
        say(
            f"{change.effect}: {change.image} is {change.label}; was {change.old}, now {change.new}"
        )
    if found.changed[_SHOWN:]:
        say(f"All {len(found.changed)} pictures that changed are in --json.")
    say("It is not worse beyond chance." if found.passed else "It is worse beyond chance.")
