"""Fine-tuning with a network's own activation and with PoLU, over several seeds."""

import statistics
import time
from pathlib import Path
from typing import Any

import click
import msgspec

import polu_export
from polu_cli.process import keep_freed_memory, quiet
from polu_export.api.evaluate import evaluate
from polu_export.api.inspect import describe
from polu_export.util.files import write_text
from polu_export.util.markdown import table


class Result(msgspec.Struct):
    top1: float
    seconds: float
    shares: list[float]  # each PoLU layer's negative share


def run(
    data: str, output: Path, network: str, activation: str | None, seed: int, **options: Any
) -> Result:
    """A finished run is read back, and an unfinished one goes on."""
    folder = output / f"{Path(network).name}_{activation or 'own'}_{seed}"
    file, start = folder / "result.json", time.perf_counter()
    if not file.exists():
        options |= {"init": network, "activation": activation, "seed": seed}
        with quiet():
            best = polu_export.train(data, folder, resume=folder.exists(), **options)
            seconds = time.perf_counter() - start
            shares = [row.negative_share for row in describe(best).exponents] if activation else []
            result = Result(evaluate(best, data).top1, seconds, shares)
        write_text(file, msgspec.json.encode(result).decode())
    return msgspec.json.decode(file.read_bytes(), type=Result)


def summary(results: list[Result]) -> list[str]:
    scores = [result.top1 for result in results]
    shares = sorted(100 * share for result in results for share in result.shares)
    return [
        f"{statistics.mean(scores):.2f}",
        ", ".join(f"{score:.2f}" for score in scores),
        f"{statistics.median(shares):.1f} ({shares[0]:.1f} to {shares[-1]:.1f})" if shares else "",
        f"{statistics.mean(result.seconds for result in results):.0f}",
    ]


@click.command(help=__doc__)
@click.argument("data")
@click.argument("networks", nargs=-1, required=True)
@click.option("-o", "--output", type=Path, default="runs/transfer", help="Run again to resume.")
@click.option("--seeds", default=3, show_default=True)
@click.option("--size", type=int)
@click.option("--epochs", type=int)
@click.option("--limit", type=int, help="Training images.")
def main(data: str, networks: tuple[str, ...], output: Path, seeds: int, **options: int) -> None:
    keep_freed_memory()
    rows = []
    for network in networks:
        for activation in (None, "polu"):
            results = [run(data, output, network, activation, i, **options) for i in range(seeds)]
            rows.append([network, activation or "its own", *summary(results)])
    columns = ["top-1, %", "each seed", "median negative share, %", "seconds a run"]
    print(table(["network", "activation", *columns], rows))


if __name__ == "__main__":
    main()
