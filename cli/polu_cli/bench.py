"""`polu-export bench`."""

from pathlib import Path
from typing import Any

import click

from polu_cli import options, process
from polu_cli.output import megabytes, print_json, print_table, say, warn
from polu_export.api.options import BenchOptions, FileChoice
from polu_export.data.options import DataOptions
from polu_export.runtime.options import RunOptions


@click.command("bench")
@click.argument("package", metavar="DIR", type=options.PATH)
@options.of(BenchOptions, DataOptions, FileChoice, RunOptions)
@options.as_json
def command(package: Path, as_json: bool, **flags: Any) -> None:
    """Latency, throughput, size and accuracy of each file on this machine."""
    process.limit_torch(flags["threads"])
    from polu_export.api.bench import bench

    results, skipped = bench(package, **options.given(flags))
    caveats = {r.accuracy.warning for r in results if r.accuracy and r.accuracy.warning}
    for line in [*(f"{name} was not run: {why}." for name, why in skipped.items()), *caveats]:
        (warn if as_json else say)(line)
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
