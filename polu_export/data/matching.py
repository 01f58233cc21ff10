"""Which of a model's classes each class of the data is."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from polu_export.errors import PoluError
from polu_export.util.text import some

# Where the data's classes come from. Only a list of its own gives them an order.
Naming = Literal["list", "table", "folders"]
AND = "\x1f"  # Joins the labels of a picture that has several. Alone, it stands for none.


def loosely(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name).casefold().replace("_", " ")
    return str(int(name)) if name.isdecimal() else plain


def match_classes(
    classes: tuple[str, ...], naming: Naming, count: int, namings: Sequence[Sequence[str]]
) -> list[int]:
    """Each class's place among a model's `count`, or -1. `namings` are its lists of names."""
    if not namings:
        return _without_names(classes, naming, count)
    if any(tuple(names) == classes for names in namings):
        return list(range(count))
    numbered = all(name.isdecimal() for name in classes)
    if numbered and not any(name.isdecimal() for names in namings for name in names):
        return [int(name) if int(name) < count else -1 for name in classes]
    exact: dict[str, int] = {}
    loose: dict[str, int] = {}
    for names in namings:
        for i, name in enumerate(names):
            for index, key in ((exact, name), (loose, loosely(name))):
                index[key] = i if index.get(key, i) == i else -1
    return [exact.get(name, loose.get(loosely(name), -1)) for name in classes]


def _without_names(classes: tuple[str, ...], naming: Naming, count: int) -> list[int]:
    """Every way of numbering the classes that fits the model must give the same places."""
    if all(name.isdecimal() and int(name) < count for name in classes):
        if naming != "folders" or len(classes) < count:
            return [int(name) for name in classes]
    elif len(classes) != count:
        raise PoluError(
            f"the data has {len(classes)} classes but the model has {count}, without names: "
            "pass --classes"
        )
    # timm's order is also that of the numbers' values.
    by_letter, natural = sorted(classes), sorted(classes, key=_natural)
    if naming != "list" and by_letter != natural:
        at = next(i for i in range(count) if by_letter[i] != natural[i])
        raise PoluError(
            f"the model has no class names, and its classes from {at} on may be "
            f"{some(by_letter[at:])}, as torchvision sorts them, or {some(natural[at:])}, as timm "
            "does: pass --classes in the model's order"
        )
    return list(range(count))


def _natural(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name.lower()))]
