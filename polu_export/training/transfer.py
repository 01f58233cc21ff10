"""A network from elsewhere, made ready for new classes."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from polu_export.data.open import Data
from polu_export.errors import PoluError, explained
from polu_export.frontend import factory
from polu_export.frontend.hints import Hints
from polu_export.frontend.resolve import open_source
from polu_export.frontend.source import Source
from polu_export.frontend.torch_ends import Adapted
from polu_export.models.convert import convert
from polu_export.models.modes import set_mode
from polu_export.models.nin import NIN
from polu_export.training.settings import Settings
from polu_ops.module import PoLU

_RIDGE = 1e-3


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


class _Pooled(nn.Module):
    """The mean of a map's pixels or of a transformer's tokens."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3)) if x.dim() == 4 else x.mean(1) if x.dim() == 3 else x


class _LastLayer(TorchFunctionMode):
    """Watches a run for the last call that is given a matrix or a kernel."""

    features: Tensor
    weight: nn.Parameter | None = None
    bias: nn.Parameter | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) > 1 and isinstance(args[1], nn.Parameter) and args[1].dim() > 1:
            self.features, self.weight = args[:2]
            self.bias = args[2] if args[2:] and isinstance(args[2], nn.Parameter) else None
        return func(*args, **(kwargs or {}))


def _last_layer(network: nn.Module, x: Tensor) -> _LastLayer:
    last = _LastLayer()
    with last, torch.no_grad():
        network(x)
    if last.weight is None:
        raise PoluError("the network has no last layer with weights")
    return last


def prepare(settings: Settings) -> tuple[nn.Module, bool]:
    """The network with one output for each class, and whether its last layer is still unfitted."""
    start, contract = settings.start, settings.contract
    assert start and contract.classes
    hints = Hints(**{k: tuple(v) if isinstance(v, list) else v for k, v in start.hints.items()})  # type: ignore[arg-type]
    source, example = open_start(start.init, hints), torch.full((2, *contract.shape), 0.5)
    network = source.network
    assert isinstance(network, nn.Module)
    if start.to_polu:
        network = _with_polu(network, example, start.to_polu)
    with torch.no_grad():
        output = network(example)
    own, count = source.classes.names if source.classes else (), len(contract.classes)
    if source.task == "features" or output.dim() > 2:
        head = nn.Linear(_Pooled()(output).shape[1], count)
        network, fitted = nn.Sequential(network, _Pooled(), head), False
    elif start.init is None and output.shape[1] == count:
        fitted = True
    else:
        rows = [own.index(name) if own.count(name) == 1 else None for name in contract.classes]
        fitted = None not in rows and output.shape[1] > 1
        _replace_head(network, example, rows if fitted else None, count)
    if isinstance(network, NIN) and settings.architecture:
        network.architecture = settings.architecture
    return network.requires_grad_(), not fitted and start.init is not None


def _with_polu(network: nn.Module, example: Tensor, options: dict[str, Any]) -> nn.Module:
    if isinstance(network, Adapted):
        network.wrapped_network = _with_polu(network.wrapped_network, example, options)
        return network
    if any(isinstance(module, PoLU) for module in network.modules()):
        return network
    return convert(network, example, **options)


def _replace_head(network: nn.Module, example: Tensor, rows: list[Any] | None, count: int) -> None:
    """With `rows`, the new last layer is those rows of the old one."""
    last = _last_layer(network, example)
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


def fit_head(
    network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], autocast: Callable[[], Any]
) -> None:
    """Logistic regression on the features, so that a random layer's gradients cannot spoil them."""
    set_mode(network, training=False)
    rows, targets = [], []
    for x, labels in batches:
        with autocast():
            last = _last_layer(network, x)
        rows.append(_Pooled()(last.features.float()))
        targets.append(labels)
    assert last.weight is not None
    features, labels = torch.cat(rows), torch.cat(targets)
    if features.shape[1] != last.weight[0].numel():  # A wide kernel keeps its random start.
        return
    centre = features.mean(0) if last.bias is not None else torch.zeros_like(features[0])
    spread = (features - centre).square().mean().sqrt() + 1e-12
    features = (features - centre) / spread
    weight = features.new_zeros(len(last.weight), features.shape[1], requires_grad=True)
    bias = features.new_zeros(len(last.weight), requires_grad=last.bias is not None)
    search = torch.optim.LBFGS([weight, bias], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        search.zero_grad()
        total: Tensor = functional.cross_entropy(
            features @ weight.T + bias, labels, label_smoothing=0.1
        )
        total += _RIDGE * features.shape[1] ** 0.5 * weight.square().sum()
        total.backward()
        return total

    search.step(loss)
    last.weight.data.copy_((weight.data / spread).reshape(last.weight.shape))
    if last.bias is not None:
        last.bias.data.copy_(bias.data - weight.data @ centre / spread)
