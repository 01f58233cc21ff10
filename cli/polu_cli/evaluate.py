"""`polu-export eval`."""

from pathlib import Path
from typing import Any

import click

from polu_cli import options
from polu_cli.output import print_json, say


@click.command("eval")
@click.argument("source", metavar="MODEL|DIR", type=options.PATH)
@click.option("--data", metavar="PATH", required=True, help="Labelled images; their test split.")
@click.option("--limit", type=options.COUNT, help="Use only this many images.")
@options.file
@options.threads
@options.as_json
@options.hints
def command(source: Path, as_json: bool, **flags: Any) -> None:
    """Top-1 and top-5 accuracy of a checkpoint or of any file in a package."""
    from polu_export.api.evaluate import evaluate

    result = evaluate(source, **options.given(flags))
    if as_json:
        print_json(result)
    else:
        say(f"top-1 {result.top1:.2f}%, top-5 {result.top5:.2f}% on {result.images} images")
