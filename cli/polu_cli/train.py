"""`polu-export train`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from polu_cli import options
from polu_cli.output import say, warn
from polu_ops import VARIANTS

if TYPE_CHECKING:
    from polu_export.training.run import Epoch


@click.command("train")
@click.option(
    "--data", metavar="PATH", help="cifar10, cifar100, an archive, parquet or a folder per class."
)
@click.option(
    "-o", "--output", type=options.PATH, help="The run's folder.  [default: runs/run-NNN]"
)
@click.option("--resume", is_flag=True, help="Continue the run in -o, or the latest in runs/.")
@click.option("--recipe", type=click.Choice(["short", "paper"]), help="[default: short]")
@click.option(
    "--activation",
    type=click.Choice(["polu", "relu", "leaky-relu", "prelu", "elu"]),
    help="[default: polu]",
)
@click.option("--variant", type=click.Choice(VARIANTS), help="[default: signed]")
@click.option(
    "--exponents", type=click.Choice(["channel", "shared", "fixed"]), help="[default: channel]"
)
@click.option("--exponent", type=float, help="The starting or fixed exponent.  [default: 0.5]")
@click.option("--max-slope", type=float, help="Cap on PoLU's d/dx.  [default: 4]")
@click.option("--exact-gradient", is_flag=True, help="No cap, as in the paper.")
@click.option(
    "--augment/--no-augment", default=None, help="Random shifts and flips.  [default: on]"
)
@click.option(
    "--preprocessing",
    type=click.Choice(["standardize", "contrast", "zca"]),
    help="[default: the recipe's]",
)
@click.option(
    "--size", metavar="H[,W]", callback=options.numbers(int), help="Resize images to this."
)
@click.option("--batch-size", type=options.COUNT, help="Over all processes.  [default: 128]")
@click.option("--learning-rate", type=float, help="[default: the recipe's]")
@click.option("--seed", type=int, help="[default: 0]")
@options.run_size
@options.device
def command(data: str | None, output: Path | None, exact_gradient: bool, **flags: Any) -> None:
    """Train a PoLU-NIN or one of its baselines."""
    from polu_export.training.start import train

    chosen = options.given(flags)
    if exact_gradient:
        if "max_slope" in chosen:
            raise click.UsageError("choose one of --max-slope and --exact-gradient")
        chosen["max_slope"] = None
    if len(chosen.get("size", ())) == 1:
        chosen["size"] *= 2
    try:
        best = train(data, output, report=_print_epoch, **chosen)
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
