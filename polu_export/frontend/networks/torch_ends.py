"""A torch network with preprocessing in front of it and one tensor behind it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from polu_export.errors import explained
from polu_export.frontend.facts import Facts
from polu_export.frontend.networks import Network
from polu_export.frontend.outputs import choose_output, is_vector
from polu_export.models.preprocessing import Standardize

_Path = tuple[Any, ...]


class Adapted(nn.Module):
    def __init__(self, network: nn.Module, preprocess: nn.Module, path: _Path = ()) -> None:
        super().__init__()
        self.preprocess, self.wrapped_network, self.path = preprocess, network, path
        self.flattens = False

    def forward(self, x: Tensor) -> Tensor:
        output = self.wrapped_network(self.preprocess(x))
        for step in self.path:
            output = output[step]
        result: Tensor = output.reshape(x.shape[0], -1) if self.flattens else output
        return result


class _Swap(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, 2:], x[:, 1:2], x[:, :1]], 1)


def adapt(network: nn.Module, own: Network, facts: Facts) -> nn.Module:
    assert facts.shape
    preprocess: nn.Module = nn.Identity()
    if facts.mean and facts.std and not own.standardizes:
        preprocess = Standardize(facts.mean, facts.std, len(facts.shape) + 1)
    if own.needs_swap(facts):
        preprocess = nn.Sequential(preprocess, _Swap())
    adapted, x = Adapted(network, preprocess), torch.full((own.batch or 2, *facts.shape), 0.5)
    adapted.training = False
    with explained(f"the network does not run on an input of {list(facts.shape)}"):
        with torch.no_grad():
            found = _tensors(adapted(x.clone()))
        if len(found) > 1 and facts.output_key is None:
            with torch.enable_grad():
                found = _tensors(adapted(x.requires_grad_().clone()))
        shapes = {name: tuple(tensor.shape[1:]) for name, (_, tensor) in found.items()}
        key = choose_output(shapes, facts.output_key, lambda a, b: _feeds(found[a][1], found[b][1]))
        adapted.path, output = found[key]
        if output.dim() == 0 or len(output) != len(x):
            raise ValueError(f"it gives {list(output.shape)} for a batch of {len(x)}")
    adapted.flattens = is_vector(shapes[key]) and shapes[key] != (math.prod(shapes[key]),)
    plain = not (adapted.path or adapted.flattens) and isinstance(preprocess, nn.Identity)
    return network if plain else adapted


def _tensors(value: Any, path: _Path = (), name: str = "") -> dict[str, tuple[_Path, Tensor]]:
    """Each float tensor in an output by its name, with the way to it."""
    if isinstance(value, Tensor):
        return {name or "0": (path, value)} if value.is_floating_point() else {}
    if isinstance(value, Mapping):
        parts = [(key, key) for key in value]
    elif isinstance(value, tuple | list):
        parts = list(enumerate(getattr(value, "_fields", range(len(value)))))
    else:
        return {}
    found: dict[str, tuple[_Path, Tensor]] = {}
    for step, label in parts:
        found |= _tensors(value[step], (*path, step), f"{name}.{label}".lstrip("."))
    return found


def _feeds(one: Tensor, other: Tensor) -> bool:
    if not (one.requires_grad and other.requires_grad):
        return False
    (slope,) = torch.autograd.grad(other.sum(), one, retain_graph=True, allow_unused=True)
    return slope is not None
