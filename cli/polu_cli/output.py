"""Printing. Users' text stays text: no escape sequences, no formulas."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress

import click

from polu_export.util.text import printable


def say(line: str = "") -> None:
    click.echo(printable(line))


def warn(line: str) -> None:
    with suppress(BrokenPipeError):
        click.echo(printable(line), err=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def print_json(value: object) -> None:
    """ASCII only, with null for a figure that is not finite."""
    import msgspec

    text = json.dumps(msgspec.to_builtins(value, enc_hook=str))
    click.echo(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))


def megabytes(size: int) -> str:
    return f"{size / 1e6:.2f} MB"
