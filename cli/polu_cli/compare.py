"""`polu-export compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from polu_cli import options, process
from polu_cli.output import say
from polu_export.training.options import CompareOptions, DeviceOptions, RunSize

if TYPE_CHECKING:
    from polu_export.training.paper.experiments import Outcome


@click.command("compare")
@click.option("-o", "--output", type=options.PATH, default="comparison", show_default=True)
@options.of(CompareOptions, RunSize, DeviceOptions)
def command(output: Path, **flags: Any) -> None:
    """Run the paper's experiments. Run it again to resume."""
    process.keep_freed_memory()
    from polu_export.api.compare import compare

    tables, left = compare(output, _print, **options.given(flags))
    say(f"The tables and plots are in {tables}")
    if left:
        say(f"{left} runs are not finished: give the same command again to go on.")


def _print(outcome: "Outcome") -> None:
    result = "diverged" if outcome.test_error is None else f"test error {outcome.test_error:.2f}%"
    say(f"{outcome.network} on {outcome.column}, seed {outcome.seed}: {result}")
