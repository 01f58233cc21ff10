"""`polu-export eval`."""

from typing import Any

import click

from polu_cli import options, process
from polu_cli.output import print_json, say, warn
from polu_export.api.options import EvalOptions
from polu_export.data.options import DataOptions
from polu_export.frontend.hints import Hints
from polu_export.runtime.options import RunOptions


@click.command("eval")
@click.argument("source", metavar="MODEL|DIR")
@click.option("--data", metavar="PATH", required=True, help="Labelled images; their test split.")
@options.as_json
@options.of(EvalOptions, DataOptions, RunOptions, Hints)
def command(source: str, data: str, as_json: bool, **flags: Any) -> None:
    """Top-1 and top-5 accuracy of a checkpoint or of any file in a package."""
    process.limit_torch(flags["threads"])
    from polu_export.api.evaluate import evaluate

    result = evaluate(source, data, describe=warn if as_json else say, **options.given(flags))
    if as_json:
        print_json(result)
    else:
        caveat = f" ({result.warning})" if result.warning else ""
        say(f"top-1 {result.top1:.2f}%, top-5 {result.top5:.2f}% on {result.images} images{caveat}")
