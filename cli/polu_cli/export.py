"""`polu-export MODEL`."""

import time
from pathlib import Path
from typing import Any

import click

from polu_cli import options, process
from polu_cli.output import print_table, say
from polu_export.api.options import ExportOptions
from polu_export.compiler.options import CompileOptions
from polu_export.data.options import DataOptions
from polu_export.frontend.hints import Hints
from polu_export.package.artifacts import FLAGS, KINDS
from polu_export.util.progress import logged


def _format(flag: str) -> options.Decorator:
    writes = [
        a.name + "".join(f" with --{other}" for other in a.flags if other != flag)
        for a in KINDS
        if flag in a.flags
    ]
    needs = " Needs --data." * FLAGS[flag].needs_data
    return click.option(f"--{flag}", is_flag=True, help=f"Write {' and '.join(writes)}.{needs}")


@click.command("export")
@click.argument("source", metavar="MODEL")
@click.option("-o", "--output", type=options.PATH, default="model_export", show_default=True)
@options.together([_format(flag) for flag in FLAGS])
@options.of(ExportOptions, DataOptions, CompileOptions, Hints)
def command(source: str, output: Path, **flags: Any) -> None:
    """Write a verified package for a model file, or for a published model as hf:NAME."""
    from polu_export.frontend.readers.kinds import identify

    identify(source)  # Name a wrong file before torch takes seconds to load.
    process.limit_torch(None)
    process.print_notes(say)

    from polu_export.api.export import export
    from polu_export.api.reports.summary import export_table
    from polu_export.api.serving import advice, time_files

    start, stages = time.monotonic(), [""]

    def log(stage: str) -> None:
        if stage != stages[-1]:
            stages.append(stage)
            say(f"[{time.monotonic() - start:3.0f} s] {stage}")

    with logged(log):
        manifest = export(source, None, output, **options.given(flags))
        times, contract = time_files(output), manifest.contract
    print_table(*export_table(manifest, times))
    for key, result in manifest.accuracy.items():
        say(f"{key}: {result.describe()}")
    for name in manifest.near_misses:
        say(f"{name} resembles PoLU but computes something else, so it was left as it is")
    say(f"Input: {contract.describe()}.")
    if contract.transform and contract.unit_range:
        say(f"Pictures: {contract.transform.describe()}.")
    elif contract.transform:
        say("Pictures: none, until you export with --mean and --std.")
    say(f"Output: {contract.describe_output()}.")
    say(f"Wrote {output}. {advice(manifest, times)}")
