"""A network from elsewhere, made ready for new classes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from polu_export.data.open import Data
from polu_export.errors import PoluError, explained
from polu_export.frontend.hints import Hints
from polu_export.frontend.networks.of_torch import TorchNetwork
from polu_export.frontend.networks.torch_ends import Adapted
from polu_export.frontend.readers import factory
from polu_export.frontend.resolve import open_source
from polu_export.frontend.source import Source
from polu_export.models.convert import convert
from polu_export.models.nin import NIN
from polu_export.training.finetune.head import Pooled, last_layer
from polu_export.training.finetune.initial import Transferred
from polu_export.training.settings import Transfer
from polu_ops.module import polu_layers


def open_start(init: Data | None, hints: Hints, seed: int) -> Source:
    if init is None:
        torch.manual_seed(seed)
        return open_source(factory.build(str(hints.model)), replace(hints, model=None))
    source = open_source(init, hints)
    if not isinstance(source.network, TorchNetwork) or source.network.scripted:
        raise PoluError(f"{init} cannot be trained: pass its checkpoint, with --model if need be")
    if batch := source.network.batch:
        raise PoluError(f"{init} takes only batches of {batch}: export it with a free batch")
    return source


def reopen_start(start: Transfer, copy: Path | None, seed: int) -> Source:
    """`copy` is the run's own of its source."""
    hints: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in start.hints.items()}
    return open_start(copy or start.init, Hints(**hints), seed)


def transfer(source: Source, start: Transfer) -> Transferred:
    """The network with one output for each class."""
    contract, facts = start.contract, source.facts
    assert contract.classes and isinstance(source.network, TorchNetwork)
    network, example = source.network.module, torch.full((2, *contract.shape), 0.5)
    converted = []
    if start.to_polu and not polu_layers(network):
        network = _with_polu(network, example, start.to_polu)
        converted = polu_layers(network) if start.to_polu["keep_answers"] else []
    with torch.no_grad():
        output = network(example)
    own, count = facts.classes.names if facts.classes else (), len(contract.classes)
    old: Tensor | None
    named = False
    if facts.task == "features" or output.dim() > 2:
        head = nn.Linear(Pooled()(output).shape[1], count)
        network, old = nn.Sequential(network, Pooled(), head), head.weight.data[:0]
    elif start.init is None and output.shape[1] == count:
        old = None
    else:
        rows = [own.index(name) if own.count(name) == 1 else None for name in contract.classes]
        named = None not in rows and output.shape[1] > 1
        old = _replace_head(network, example, rows if named else None, count)
    if isinstance(network, NIN) and start.architecture:
        network.architecture = start.architecture
    return Transferred(network.requires_grad_(), old, named, converted)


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
