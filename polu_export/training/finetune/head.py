"""A network's last layer: finding it, and fitting it before anything else is trained."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from polu_export.errors import PoluError
from polu_export.models.modes import set_mode
from polu_export.training.objective import Objective

# The weight of the old classes' logits beside the features, and the ridge times the images. The
# first suits classes that resemble the old ones, and the second any others.
_NEAR, _FAR = (1.5, 20.0), (0.0, 3.0)
_FOLDS = 5
_CHANCE = 0.02  # A smaller lead in so few images is chance, and what the source knew then wins.
_FACTORS, _SOFTER = [2 ** (i / 8) for i in range(-40, 25)], slice(41)


class Pooled(nn.Module):
    """The mean of a map's pixels or of a transformer's tokens."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3)) if x.dim() == 4 else x.mean(1) if x.dim() == 3 else x


class _LastLayer(TorchFunctionMode):
    """Watches a run for the last call that is given a matrix or a kernel."""

    features: Tensor
    output: Tensor  # the whole network's
    weight: nn.Parameter | None = None
    bias: nn.Parameter | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) > 1 and isinstance(args[1], nn.Parameter) and args[1].dim() > 1:
            self.features, self.weight = args[:2]
            self.bias = args[2] if args[2:] and isinstance(args[2], nn.Parameter) else None
        return func(*args, **(kwargs or {}))


def last_layer(network: nn.Module, x: Tensor) -> _LastLayer:
    last = _LastLayer()
    with last, torch.no_grad():
        last.output = network(x)
    if last.weight is None:
        raise PoluError("the network has no last layer with weights")
    return last


@torch.no_grad()
def temper_head(objective: Objective, batches: Sequence[Tensor]) -> None:
    """Scale a last layer that is kept to the confidence that the loss asks for.

    Most networks are surer than smoothed labels allow, and training would spoil their features
    only to make them less so.
    """
    set_mode(objective, training=False)

    def logits() -> Tensor:
        return torch.cat([objective.logits(x) for x in batches])

    labels = logits().argmax(1)  # Its own answers: being wrong is for training to mend.
    last = last_layer(objective.model, batches[0])
    _scale_head(last, logits, lambda found: objective.loss(found, labels), _FACTORS[_SOFTER])


@torch.no_grad()
def calibrate_head(
    objective: Objective, batches: Callable[[], Iterable[tuple[Tensor, Tensor]]]
) -> None:
    """Scale the last layer so that its probabilities fit these pictures. No answer changes."""
    set_mode(objective, training=False)
    labels = torch.cat([own for _, own in batches()])

    def logits() -> Tensor:
        return torch.cat([objective.logits(objective.floats(pixels)) for pixels, _ in batches()])

    def loss(found: Tensor) -> Tensor:
        # As Platt does: a few pictures that are all right do not show that every one will be.
        doubt = found.shape[1] / (found.shape[1] - 1) / (len(labels) + 2)
        return functional.cross_entropy(found, labels, label_smoothing=min(doubt, 1))

    last = last_layer(objective.model, objective.floats(next(iter(batches()))[0]))
    _scale_head(last, logits, loss, _FACTORS)


def _scale_head(
    last: _LastLayer,
    logits: Callable[[], Tensor],
    loss: Callable[[Tensor], Tensor],
    factors: Sequence[float],
) -> None:
    before = logits()
    factor = min(factors, key=lambda factor: loss(factor * before).item())
    saved = {p: p.clone() for p in (last.weight, last.bias) if p is not None}
    for parameter in saved:
        parameter.mul_(factor)
    after = logits()
    # A norm or an activation may follow the layer, and then does not pass the factor on.
    passed_on = (after.softmax(1) - (factor * before).softmax(1)).abs().mean(0).sum() < 0.05
    if not passed_on or loss(after) > loss(before):
        for parameter, value in saved.items():
            parameter.copy_(value)


def fit_head(
    network: nn.Module,
    old: Tensor,
    named: bool,
    batches: Iterable[tuple[Tensor, Tensor]],
    autocast: Callable[[], Any],
) -> bool:
    """Logistic regression on the features, so that a random layer's gradients cannot spoil them.

    `old` holds the rows of the last layer that the network had, if it had one. With `named`, the
    layer holds the rows of classes with the same names, and is kept if it errs no more than a new
    one would. Gives whether it was replaced. Every class counts the same, however rare.
    """
    set_mode(network, training=False)
    rows, targets, answers = [], [], []
    for x, labels in batches:
        with autocast():
            last = last_layer(network, x)
        rows.append(Pooled()(last.features.float()))
        targets.append(labels)
        answers.append(last.output.argmax(1))
    assert last.weight is not None
    features, labels, count = torch.cat(rows), torch.cat(targets), len(last.weight)
    if features.shape[1] != last.weight[0].numel():  # A wide kernel keeps the start that it has.
        return not named
    sizes = labels.bincount(minlength=count)
    shares = 1 / (sizes[labels] * sizes.count_nonzero())
    centre = features.mean(0) if last.bias is not None else torch.zeros_like(features[0])
    spread = (features - centre).square().mean().sqrt() + 1e-12
    features, old = (features - centre) / spread, old.to(features)
    old = old * features.norm() / ((features @ old.T).norm() + 1e-12)

    def fit(kept: Tensor, share: float, ridge: float) -> tuple[Tensor, Tensor]:
        basis = torch.cat([torch.eye(features.shape[1]).to(old), share * old])
        inputs = features[kept] @ basis.T
        weight, bias = _regress(inputs, labels[kept], shares[kept], count, ridge, last.bias)
        return weight @ basis, bias

    def error(candidate: tuple[float, float]) -> float:
        wrong = 0.0
        for fold in range(min(_FOLDS, len(labels))):
            weight, bias = fit(folds != fold, *candidate)
            missed = (features @ weight.T + bias).argmax(1) != labels
            wrong += float(shares[missed & (folds == fold)].sum())
        return wrong

    folds = torch.arange(len(labels), device=labels.device) % _FOLDS
    near, far = (error(_NEAR), error(_FAR)) if len(old) else (math.inf, 0)
    if named and float(shares[torch.cat(answers) != labels].sum()) <= min(near, far) + _CHANCE:
        return False
    weight, bias = fit(folds >= 0, *(_NEAR if near <= far + _CHANCE else _FAR))
    last.weight.data.copy_((weight / spread).reshape(last.weight.shape))
    if last.bias is not None:
        last.bias.data.copy_(bias - weight @ centre / spread)
    return True


def _regress(
    features: Tensor,
    labels: Tensor,
    shares: Tensor,
    count: int,
    ridge: float,
    with_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    weight = features.new_zeros(count, features.shape[1], requires_grad=True)
    bias = features.new_zeros(count, requires_grad=with_bias is not None)
    search = torch.optim.LBFGS([weight, bias], max_iter=40, line_search_fn="strong_wolfe")
    penalty = ridge * features.shape[1] ** 0.5 / len(labels)

    def loss() -> Tensor:
        search.zero_grad()
        logits = features @ weight.T + bias
        each = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
        total: Tensor = each @ shares / shares.sum() + penalty * weight.square().sum()
        total.backward()
        return total

    search.step(loss)
    return weight.data, bias.data
