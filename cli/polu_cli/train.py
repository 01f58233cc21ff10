"""`polu-export train`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from polu_cli import options, process
from polu_cli.output import say, warn
from polu_export.data.options import DataOptions
from polu_export.frontend.hints import Hints
from polu_export.training.options import UNUSED_HINTS, DeviceOptions, RunSize, TrainOptions

if TYPE_CHECKING:
    from polu_export.training.folder import Epoch


@click.command("train")
@click.option("--data", metavar="PATH", help="Labelled images, or cifar10 or cifar100.")
@click.option(
    "-o", "--output", type=options.PATH, help="The run's folder.  [default: runs/run-NNN]"
)
@click.option("--resume", is_flag=True, help="Continue the run in -o, or the latest in runs/.")
@options.of(RunSize, TrainOptions, DataOptions, Hints, DeviceOptions, without=UNUSED_HINTS)
def command(data: str | None, output: Path | None, **flags: Any) -> None:
    """Fine-tune a network, or train a PoLU-NIN, one of its baselines or your own network."""
    process.limit_torch(None)
    process.keep_freed_memory()
    from polu_export.api.train import train

    try:
        best = train(data, output, report=_print_epoch, describe=say, **options.given(flags))
    except KeyboardInterrupt:
        warn("Add --resume to continue from the last checkpoint.")
        raise
    if os.environ.get("RANK", "0") == "0":
        say(f"The best checkpoint is {best}")


def _print_epoch(row: "Epoch") -> None:
    say(
        f"epoch {row.epoch}: loss {row.train_loss:.3f}, training error {row.train_error:.1f}%, "
        f"validation error {row.validation_error:.1f}%, {row.seconds:.0f} s"
    )
