"""`polu-export MODEL`."""

from pathlib import Path
from typing import Any

import click

from polu_cli import options
from polu_cli.check import print_report
from polu_cli.output import say


@click.command("export")
@click.argument("source", metavar="MODEL", type=options.PATH)
@click.option("-o", "--output", type=options.PATH, default="model_export", show_default=True)
@click.option("--onnx", is_flag=True, help="model.onnx and model.fast.onnx (the default).")
@click.option("--int8", is_flag=True, help="Also model.int8.onnx; needs --data.")
@click.option("--torchscript", is_flag=True, help="model.torchscript.")
@click.option("--pt2", is_flag=True, help="model.pt2.")
@click.option("--data", metavar="PATH", help="Real images, for parity and int8. None is stored.")
@click.option(
    "--max-drop", default=0.5, show_default=True, help="Points of top-1 that int8 may lose."
)
@click.option("--compact", is_flag=True, help="Smaller, slower files: no transformed kernels.")
@options.hints
def command(source: Path, output: Path, **flags: Any) -> None:
    """Write a verified package for a model."""
    from polu_export.frontend.kinds import identify

    identify(source)  # Name a wrong file before torch takes seconds to load.

    from polu_export.api.export import Options, write_package
    from polu_export.frontend.source import Hints

    chosen = Options(**{name: flags.pop(name) for name in Options.__dataclass_fields__})
    manifest = write_package(source, Hints(**flags), output, chosen)
    print_report(manifest.parity)
    if manifest.int8:
        say(f"int8: {manifest.int8.describe()}")
    for name in manifest.near_misses:
        say(f"{name} resembles PoLU but computes something else, so it was left as it is")
    say(f"Wrote {output}. Input: {manifest.contract.describe()}.")
