"""The library's options as flags."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import click

from polu_export.util.options import Flag, flags_of, spelled

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def together(decorators: list[Decorator]) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def of(*classes: type, without: Collection[str] = ()) -> Decorator:
    fields = {name: found for options in classes for name, found in flags_of(options).items()}
    return together([_option(name, *fields[name]) for name in fields if name not in without])


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user typed."""
    source = click.get_current_context().get_parameter_source
    default = click.core.ParameterSource.DEFAULT
    return {name: value for name, value in flags.items() if source(name) is not default}


def _option(name: str, flag: Flag, default: Any) -> Decorator:
    spelling = spelled(flag.repeated or name)
    option = partial(click.option, help=flag.help, default=default)
    if flag.kind is bool:
        both = f"{spelling}/--no-{spelling[2:]}" if default is None else spelling
        return option(both, name, is_flag=True)
    if flag.listed:
        return option(spelling, name, metavar=flag.metavar, callback=partial(_numbers, flag.kind))
    kind = click.Choice(flag.choices) if flag.choices else flag.kind
    shown = bool(default) and not flag.metavar
    return option(
        spelling,
        name,
        type=kind,
        metavar=flag.metavar,
        multiple=bool(flag.repeated),
        show_default=shown,
    )


def _numbers(kind: type, _context: object, _option: object, text: str | None) -> Any:
    if text is None:
        return None
    try:
        return tuple(map(kind, text.strip("()[] ").replace("x", ",").replace(",", " ").split()))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers") from None
