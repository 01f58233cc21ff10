"""Options as dataclass fields, from which both the Python keywords and the flags come."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from polu_export.errors import PoluError

T = TypeVar("T")


@dataclass(frozen=True)
class Flag:
    help: str
    kind: type = str  # of one value; a bool whose default is None also has a `--no-` form
    metavar: str | None = None
    choices: Sequence[str] = ()
    least: float | None = None
    listed: bool = False  # several values with commas between them
    repeated: str | None = None  # the name of the flag that adds one value each time it is given


def flag(help: str, kind: type = str, default: Any = None, **more: Any) -> Any:
    return dataclasses.field(default=default, metadata={Flag: Flag(help, kind, **more)})


def switch(help: str) -> Any:
    return flag(help, bool, False)


def flags_of(options: type[Any]) -> dict[str, tuple[Flag, Any]]:
    """Each field's flag and default."""
    return {f.name: (f.metadata[Flag], f.default) for f in dataclasses.fields(options)}


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def take(options: type[T], keywords: dict[str, Any]) -> T:
    """Build `options` from the keywords that are its own, and remove those from `keywords`."""
    values = {}
    for name, (described, _) in flags_of(options).items():
        if (value := keywords.pop(name, None)) is None:
            continue
        if described.repeated and isinstance(value, str):
            value = (value,)
        if described.listed and not hasattr(value, "__len__"):
            value = (value,)
        for one in value if described.repeated or described.listed else (value,):
            if described.choices and one not in described.choices:
                choices = ", ".join(described.choices)
                raise PoluError(f"{spelled(name)} must be one of {choices}, not {one!r}")
            if described.least is not None and not one >= described.least:
                raise PoluError(f"{spelled(name)} must be at least {described.least}, not {one}")
        values[name] = tuple(map(described.kind, value)) if described.listed else value
    return options(**values)


def refuse_rest(keywords: Mapping[str, Any]) -> None:
    if keywords:
        raise PoluError(f"there is no option named {', '.join(keywords)}")


def given(options: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    values = {name: getattr(options, name) for name in flags_of(type(options))}
    defaults = flags_of(type(options))
    return {
        name: value
        for name, value in values.items()
        if value is not None and (defaults[name][1] is None or value != defaults[name][1])
    }
