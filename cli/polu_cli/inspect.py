"""`polu-export inspect`."""

from typing import Any

import click

from polu_cli import options
from polu_cli.output import megabytes, print_json, print_table, say
from polu_export.frontend.hints import Hints


@click.command("inspect")
@click.argument("source", metavar="MODEL|DIR")
@options.as_json
@options.of(Hints)
def command(source: str, as_json: bool, **hints: Any) -> None:
    """Describe a checkpoint, an ONNX file or a package."""
    from polu_export.api.inspect import describe

    found = describe(source, **options.given(hints))
    if as_json:
        print_json(found)
        return
    classes = found.classes or ()
    facts = {
        "architecture": ", ".join(
            f"{name} {value}" for name, value in (found.architecture or {}).items()
        ),
        "variant": found.variant or "no PoLU",
        "input": found.input,
        "pictures": found.pictures,
        "output": found.output,
        "of a kind that this release does not know": ", ".join(found.unknown),
        "classes": ", ".join(classes[:20])
        + (f" and {len(classes) - 20} more" if classes[20:] else ""),
    } | {name: megabytes(size) for name, size in found.sizes.items()}
    for name, value in facts.items():
        if value:
            say(f"{name}: {value}")
    if found.exponents:
        say()
        rows = [
            [
                e.layer,
                e.count,
                *(f"{v:.3f}" for v in (e.lowest, e.mean, e.highest)),
                f"{e.negative_share:.1%}",
            ]
            for e in found.exponents
        ]
        print_table(["layer", "exponents", "lowest", "mean", "highest", "negative share"], rows)
