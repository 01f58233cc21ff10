"""Finding a network's weights in whatever a training script saved."""

import re
from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from polu_export.errors import PoluError
from polu_export.formats.pickles import RESAVE
from polu_export.frontend.source import limit_weights
from polu_ops import Variant

_WRAPPERS = {"module", "_orig_mod"}
_AVERAGED = re.compile(r"(?:^|[._])(?:ema|swa|averaged?)(?:$|[._])", re.IGNORECASE)
_MAX_DEPTH, _MAX_ITEMS = 4, 5_000_000

# Tensors by their dotted path in the file, such as `state_dict.conv1.weight`, each with the path
# of the dict that holds it.
Tensors = dict[str, tuple[str, Tensor]]


def _plain(key: str) -> str:
    return ".".join(part for part in key.split(".") if part and part not in _WRAPPERS)


def collect(content: Any) -> Tensors:
    found: Tensors = {}
    whole_model, visits = False, count()

    def visit(value: Any, holder: str, path: str, depth: int) -> None:
        nonlocal whole_model
        if next(visits) > _MAX_ITEMS:
            raise PoluError(f"the file holds more than the limit of {_MAX_ITEMS:,} items")
        if isinstance(value, Tensor):
            if _plain(path) in found:
                raise PoluError(f"the file holds two tensors named {_plain(path)}")
            found[_plain(path)] = _plain(holder), value
        elif hasattr(value, "_modules"):
            whole_model = True
        elif depth < _MAX_DEPTH and isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(item, path, f"{path}.{key}", depth + 1)

    visit(content, "", "", 0)
    if whole_model and not any(name.endswith("weight") for name in found):
        raise PoluError(f"the file is a whole pickled model, which could run code: {RESAVE}")
    if not found:
        raise PoluError("the file holds no tensors")
    return found


def choose(
    tensors: Tensors, model: nn.Module, choice: str | None, variant: Variant | None
) -> dict[str, Tensor]:
    """The state dict for `model`. Where the file offers several, `choice` must name one."""
    keys = {_plain(key): key for key in model.state_dict()}
    places = _places(tensors, keys)
    if choice is not None:
        named = [
            p for p in places if f"{p}.".startswith(f"{_plain(choice)}.") or p == _plain(choice)
        ]
        if not named:
            raise PoluError(f"--weights {choice} names no weights; the file has {_options(places)}")
        places = [_plain(choice)] if _plain(choice) in named else named
    groups = [_group(tensors, place) for place in places]
    if not all(_equal(groups[0], group) for group in groups[1:]):
        raise PoluError(f"the file holds several sets of weights: pass {_options(places)}")
    if choice is None:
        _refuse_leftovers(tensors, places)
    weights = {keys.get(key, key): tensor for key, tensor in groups[0].items()}
    limit_weights(tensor.shape for tensor in weights.values())
    for key in keys.values():
        if key.rpartition(".")[2] == "mirrored" and key not in weights:
            if variant is None:
                raise PoluError("the file does not record the PoLU variant: pass --variant")
            weights[key] = torch.tensor(variant == "mirrored", dtype=torch.uint8)
    return weights


def _places(tensors: Tensors, keys: Mapping[str, str]) -> list[str]:
    """The prefixes under which the most of `keys` are found."""
    counts: dict[str, int] = {}
    for path in tensors:
        parts = path.split(".")
        for i in range(len(parts)):
            if ".".join(parts[i:]) in keys:
                place = ".".join(parts[:i])
                counts[place] = counts.get(place, 0) + 1
    if not counts:
        raise PoluError(
            f"the weights do not fit the network: the file has {next(iter(tensors))}, "
            f"where the network has {next(iter(keys), 'no weights')}"
        )
    most = max(counts.values())
    return [place for place, found in counts.items() if found == most]


def _group(tensors: Tensors, place: str) -> dict[str, Tensor]:
    """The tensors under `place`, without those of dicts that are nested deeper."""
    prefix = f"{place}." if place else ""
    return {
        path.removeprefix(prefix): tensor
        for path, (holder, tensor) in tensors.items()
        if path.startswith(prefix) and len(holder) <= len(place) and path != f"{prefix}n_averaged"
    }


def _equal(one: dict[str, Tensor], other: dict[str, Tensor]) -> bool:
    limit_weights(tensor.shape for tensor in one.values())
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def _refuse_leftovers(tensors: Tensors, places: list[str]) -> None:
    """Dropping a sibling module, or averaged weights in another form, would be a guess."""
    used = {f"{place}.{key}".lstrip(".") for place in places for key in _group(tensors, place)}
    holders = {tensors[path][0] for path in used}
    for path, (holder, tensor) in tensors.items():
        if path not in used and tensor.dim() and (holder in holders or _AVERAGED.search(holder)):
            raise PoluError(f"the file also holds {path}: to leave it out, pass {_options(places)}")


def _options(places: list[str]) -> str:
    return " or ".join(f"--weights {place or '.'}" for place in places)
