"""The settings of a new run: its recipe, what follows from the data, and the user's request."""

from typing import Any

import msgspec
import numpy as np

from polu_export.data.cifar import is_cifar
from polu_export.data.open import DataSource, locate
from polu_export.errors import PoluError, explained
from polu_export.frontend.source import Source
from polu_export.models.architecture import Architecture
from polu_export.training.division import has_own_validation
from polu_export.training.finetune.choices import choose_transfer
from polu_export.training.images import usual_size
from polu_export.training.options import Request
from polu_export.training.recipes import RECIPES
from polu_export.training.settings import Settings
from polu_export.util.options import given, spelled

_POLU_OPTIONS = ("variant", "exponents", "exponent", "max_slope", "scale")
_FULL_RATE_IMAGES = 1000
_NIN_HINTS = ("resize", "interpolation", "stretch", "antialias", "variant")


def choose_settings(data: DataSource, request: Request) -> tuple[Settings, Source | None]:
    """Also gives the source, if one had to be opened."""
    dataset, hints, changes = data.open("train"), given(request.hints), request.changes
    if len(dataset.classes) < 2 or len(np.unique(dataset.labels)) < 2 or len(dataset) < 4:  # type: ignore[arg-type]
        raise PoluError(f"{data} needs at least four labelled images, in at least two classes")
    dataset.labels_for(len(dataset.classes), dataset.classes)  # Each picture must have one.
    if changes.get("activation", "polu") != "polu" and (changes | hints).keys() & _POLU_OPTIONS:
        raise PoluError("the variant, exponent and slope options apply only to --activation polu")
    init, source = changes.pop("init", None), None
    recipe = request.size.recipe or ("short" if init is None else "finetune")
    found: dict[str, Any] = {"data": locate(data.path), "reading": data.options}
    if init is None and request.hints.model is None:
        if others := hints.keys() - _NIN_HINTS:
            raise PoluError(f"{spelled(min(others))} applies only with --init or --model")
        found |= hints | {"size": changes.get("size") or usual_size(dataset)}
    else:
        found["start"], source = choose_transfer(request, dataset)
    found |= {"classes": dataset.classes, "flip": is_cifar(dataset.classes)}
    if recipe == "finetune":  # Larger steps would learn a few pictures by heart.
        share = min(1, min(len(dataset), request.size.limit or len(dataset)) / _FULL_RATE_IMAGES)
        found["learning_rate"] = RECIPES[recipe]["learning_rate"] * share**2
    if has_own_validation(data):
        found["validation"] = "own"
    return from_recipe(recipe, found | changes), source


def from_recipe(recipe: str, changes: dict[str, Any]) -> Settings:
    """Unless `changes` has a start, the fields of `Architecture` describe a new NIN."""
    fields = {**RECIPES[recipe], **changes, "recipe": recipe}
    network = {name: fields.pop(name) for name in Architecture.__struct_fields__ if name in fields}
    fields.setdefault("start", {"type": "NewNin", "architecture": network})
    with explained("invalid training settings"):
        return msgspec.convert(msgspec.to_builtins(fields), Settings)
