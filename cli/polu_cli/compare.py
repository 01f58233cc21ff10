"""`polu-export compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from polu_cli import options
from polu_cli.output import say

if TYPE_CHECKING:
    from polu_export.training.paper.experiments import Outcome

_EXPERIMENTS = ("activations", "sharing", "variant", "gradient", "sweep")


@click.command("compare")
@click.option("-o", "--output", type=options.PATH, default="comparison", show_default=True)
@click.option("--cifar10", metavar="PATH", default="cifar10", help="[default: download]")
@click.option("--cifar100", metavar="PATH", default="cifar100", help="[default: download]")
@click.option(
    "--experiment",
    "experiments",
    type=click.Choice(_EXPERIMENTS),
    multiple=True,
    default=_EXPERIMENTS,
    help="[default: all]",
)
@click.option("--seeds", type=options.COUNT, default=3, show_default=True)
@click.option("--recipe", type=click.Choice(["paper", "short"]), default="paper", show_default=True)
@click.option("--jobs", type=options.COUNT, default=1, show_default=True, help="Runs at a time.")
@options.run_size
@options.device
def command(
    output: Path,
    cifar10: str,
    cifar100: str,
    experiments: tuple[str, ...],
    seeds: int,
    jobs: int,
    device: str,
    **flags: Any,
) -> None:
    """Run the paper's experiments. Run it again to resume."""
    from polu_export.training.paper.trials import compare

    data = {"cifar10": cifar10, "cifar100": cifar100}
    tables = compare(output, data, experiments, seeds, options.given(flags), jobs, device, _print)
    say(f"The tables and plots are in {tables}")


def _print(outcome: "Outcome") -> None:
    result = "diverged" if outcome.test_error is None else f"test error {outcome.test_error:.2f}%"
    say(f"{outcome.network} on {outcome.column}, seed {outcome.seed}: {result}")
