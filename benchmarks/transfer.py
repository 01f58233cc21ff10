"""Fine-tuning with a network's own activation and with PoLU, over several seeds."""

import json
import statistics
import time
from pathlib import Path

import click

import polu_export
from polu_cli.process import keep_freed_memory, quiet
from polu_export.api.evaluate import evaluate
from polu_export.util.markdown import table


@click.command(help=__doc__)
@click.argument("data")
@click.argument("networks", nargs=-1, required=True)
@click.option("-o", "--output", type=Path, default="runs/transfer", help="Run again to resume.")
@click.option("--seeds", default=3, show_default=True)
@click.option("--size", type=int)
@click.option("--epochs", type=int)
@click.option("--limit", type=int, help="Training images.")
@click.option("--tested", type=int, help="Test images.")
def main(
    data: str,
    networks: tuple[str, ...],
    output: Path,
    seeds: int,
    tested: int | None,
    **options: int,
) -> None:
    keep_freed_memory()
    rows = []
    for network in networks:
        for activation in (None, "polu"):
            results = []
            for seed in range(seeds):
                folder = output / f"{Path(network).name}_{activation or 'own'}_{seed}"
                if not (result := folder / "result.json").exists():
                    start = time.perf_counter()
                    with quiet():
                        best = polu_export.train(
                            data,
                            folder,
                            resume=folder.exists(),
                            **{"init": network, "activation": activation, "seed": seed} | options,
                        )
                        seconds = time.perf_counter() - start
                        result.write_text(
                            json.dumps([evaluate(best, data, limit=tested).top1, seconds])
                        )
                results.append(json.loads(result.read_text()))
            scores, seconds = zip(*results, strict=True)
            spread = f" ± {statistics.stdev(scores):.2f}" if seeds > 1 else ""
            top1 = f"{statistics.mean(scores):.2f}{spread}"
            rows.append([network, activation or "its own", top1, f"{statistics.mean(seconds):.0f}"])
    print(table(["network", "activation", "top-1, %", "seconds a run"], rows))


if __name__ == "__main__":
    main()
