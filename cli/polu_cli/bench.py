"""`polu-export bench`."""

from pathlib import Path
from typing import Any

import click

from polu_cli import options
from polu_cli.output import megabytes, print_json, print_table


@click.command("bench")
@click.argument("package", metavar="DIR", type=options.PATH)
@click.option("--data", metavar="PATH", help="Also measure accuracy on these images.")
@click.option("--limit", type=options.COUNT, help="Use only this many of them.")
@click.option("--file", "files", multiple=True, help=f"Time only these models: {options.FILES}.")
@click.option("--batch", type=options.COUNT, default=64, show_default=True, help="For throughput.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=2.0,
    show_default=True,
    help="For each figure.",
)
@options.provider
@options.threads
@options.as_json
def command(package: Path, as_json: bool, **flags: Any) -> None:
    """Latency, throughput, size and accuracy of each file on this machine."""
    from polu_export.runtime.bench import bench

    results = bench(package, **flags)
    if as_json:
        print_json(results)
        return
    header = ["file", "size", "median ms", "p99 ms", "images/s", *["top-1"] * bool(flags["data"])]
    rows = [
        [
            r.file,
            megabytes(r.size),
            f"{r.median_ms:.2f}",
            f"{r.p99_ms:.2f}",
            f"{r.images_per_second:.0f}",
        ]
        + ([f"{r.accuracy.top1:.2f}%"] if r.accuracy else [])
        for r in results
    ]
    print_table(header, rows)
