"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from polu_ops import VARIANTS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
FILES = "fast, onnx, int8, torchscript or pt2"


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def numbers(kind: type) -> Callable[[object, object, str | None], tuple[Any, ...] | None]:
    def parse(_context: object, _option: object, text: str | None) -> tuple[Any, ...] | None:
        if text is None:
            return None
        try:
            return tuple(map(kind, text.strip("()[] ").replace("x", ",").replace(",", " ").split()))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a list of numbers") from None

    return parse


def _classes(_context: object, _option: object, text: str | None) -> tuple[str, ...] | None:
    from polu_export.data.class_names import read_class_names

    return None if text is None else read_class_names(text)


hints = together(
    click.option(
        "--model", metavar="MODULE:FACTORY", help="Builds your network; or FILE.py:FACTORY."
    ),
    click.option(
        "--input-shape", metavar="C,H,W", callback=numbers(int), help="One input's shape."
    ),
    click.option(
        "--mean", metavar="R,G,B", callback=numbers(float), help="Subtracted from pixels in 0 to 1."
    ),
    click.option("--std", metavar="R,G,B", callback=numbers(float), help="Divides them next."),
    click.option(
        "--classes", metavar="A,B|FILE", callback=_classes, help="Names, or a file of one per line."
    ),
    click.option("--weights", metavar="KEY", help="Which weights, if the file holds several."),
    click.option("--variant", type=click.Choice(VARIANTS), help="If the file does not record it."),
)
threads = click.option("--threads", type=COUNT, help="Cores to use.  [default: all]")
provider = click.option(
    "--provider", default="cpu", show_default=True, help="onnxruntime execution provider."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
file = click.option("--file", help=f"Which model of the package: {FILES}.  [default: fast]")
device = click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)
run_size = together(
    click.option("--epochs", type=COUNT, help="[default: the recipe's]"),
    click.option("--width", type=float, help="Multiplies every layer's channels.  [default: 1]"),
    click.option("--limit", type=COUNT, help="Use only this many training images."),
    click.option(
        "--compile/--no-compile", default=None, help="[default: for long runs, given a compiler]"
    ),
)
