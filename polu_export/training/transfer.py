"""A network from elsewhere, made ready for new classes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from polu_export.data.open import Data
from polu_export.errors import PoluError, explained
from polu_export.frontend import factory
from polu_export.frontend.hints import Hints
from polu_export.frontend.resolve import open_source
from polu_export.frontend.source import Source
from polu_export.frontend.torch_ends import Adapted
from polu_export.models.convert import convert
from polu_export.models.nin import NIN
from polu_export.training.head import Pooled, last_layer
from polu_export.training.initial import Prepared
from polu_export.training.settings import Settings
from polu_ops.module import polu_layers


def open_start(init: Data | None, hints: Hints) -> Source:
    if init is None:
        return open_source(factory.build(str(hints.model)), replace(hints, model=None))
    source = open_source(init, hints)
    network = source.network
    if not isinstance(network, nn.Module) or any(
        isinstance(module, torch.jit.ScriptModule) for module in network.modules()
    ):
        raise PoluError(f"{init} cannot be trained: pass its checkpoint, with --model if need be")
    if source.batch:
        raise PoluError(f"{init} takes only batches of {source.batch}: export it with a free batch")
    return source


def prepare(settings: Settings, copy: Path | None) -> Prepared:
    """The network with one output for each class. `copy` is the run's own of its source."""
    start, contract = settings.start, settings.contract
    assert start and contract.classes
    hints = Hints(**{k: tuple(v) if isinstance(v, list) else v for k, v in start.hints.items()})  # type: ignore[arg-type]
    source, example = open_start(copy or start.init, hints), torch.full((2, *contract.shape), 0.5)
    network = source.network
    assert isinstance(network, nn.Module)
    converted = []
    if start.to_polu and not polu_layers(network):
        network = _with_polu(network, example, start.to_polu)
        converted = polu_layers(network) if start.to_polu["keep_answers"] else []
    with torch.no_grad():
        output = network(example)
    own, count = source.classes.names if source.classes else (), len(contract.classes)
    old: Tensor | None
    named = False
    if source.task == "features" or output.dim() > 2:
        head = nn.Linear(Pooled()(output).shape[1], count)
        network, old = nn.Sequential(network, Pooled(), head), head.weight.data[:0]
    elif start.init is None and output.shape[1] == count:
        old = None
    else:
        rows = [own.index(name) if own.count(name) == 1 else None for name in contract.classes]
        named = None not in rows and output.shape[1] > 1
        old = _replace_head(network, example, rows if named else None, count)
    if isinstance(network, NIN) and settings.architecture:
        network.architecture = settings.architecture
    return Prepared(network.requires_grad_(), old, named, converted)


def _with_polu(network: nn.Module, example: Tensor, options: dict[str, Any]) -> nn.Module:
    if isinstance(network, Adapted):
        network.wrapped_network = _with_polu(network.wrapped_network, example, options)
        return network
    return convert(network, example, **options)


def _replace_head(
    network: nn.Module, example: Tensor, rows: list[Any] | None, count: int
) -> Tensor:
    """Gives the old last layer's rows. With `rows`, the new one is those of them."""
    last = last_layer(network, example)
    for name, old in list(network.named_parameters(remove_duplicate=False)):
        if old is last.weight or old is last.bias:
            shape = (count, *old.shape[1:])
            fresh = (
                torch.randn(shape) / old[0].numel() ** 0.5 if old.dim() > 1 else torch.zeros(shape)
            )
            place, _, field = name.rpartition(".")
            layer = network.get_submodule(place)
            setattr(layer, field, nn.Parameter(old.data[rows] if rows else fresh))
            for size in {"out_features", "out_channels"} & vars(layer).keys():
                setattr(layer, size, count)
    with explained("cannot give the network a new last layer"), torch.no_grad():
        if (found := network(example).shape[1:]) != (count,):
            raise ValueError(f"it then gives {list(found)} for {count} classes")
    assert last.weight is not None
    return last.weight.data.flatten(1)
