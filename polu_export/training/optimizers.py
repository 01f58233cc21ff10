"""The optimisers of the recipes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from polu_export.training.settings import Settings

_SCALE_RATE = 0.1


class Muon(Optimizer):
    """Nesterov momentum whose update is made near-orthogonal (Jordan et al., 2024).

    `torch.optim.Muon` takes no convolution kernels, and always works in bfloat16, which most
    CPUs only emulate.
    """

    def __init__(self, kernels: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in (kernel for kernel in group["params"] if kernel.grad is not None):
                state = self.state[kernel]
                if not state:
                    state["average"] = torch.zeros_like(kernel)
                average = state["average"].lerp_(kernel.grad, 1 - group["momentum"])
                update = _orthogonalize(kernel.grad.lerp(average, group["momentum"]).flatten(1))
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(update.reshape(kernel.shape), alpha=group["lr"])


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1 with a quintic Newton-Schulz iteration."""
    rows, columns = matrix.shape
    if rows > columns:
        return _orthogonalize(matrix.T).T * float((rows / columns) ** 0.5)
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        matrix = torch.addmm(matrix, factor, matrix, beta=3.4445)
    return matrix


def build_optimizers(model: nn.Module, settings: Settings) -> list[Optimizer]:
    """Each group holds its undecayed rate as `full_lr`."""
    optimizers = _optimizers(dict(model.named_parameters()), settings)
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["full_lr"] = group["lr"]
    return optimizers


def _optimizers(named: dict[str, nn.Parameter], settings: Settings) -> list[Optimizer]:
    rate, decay = settings.learning_rate, settings.weight_decay
    if settings.optimizer == "sgd":
        by_rate: dict[float, list[nn.Parameter]] = {}
        for name, parameter in named.items():
            factor = settings.bias_rate if name.endswith("bias") else 1
            factor *= settings.head_rate if name.startswith("classifier.") else 1
            by_rate.setdefault(rate * factor, []).append(parameter)
        rated = [{"params": parameters, "lr": own} for own, parameters in by_rate.items()]
        return [torch.optim.SGD(rated, rate, momentum=0.9, weight_decay=decay, foreach=True)]
    # By name, which also finds them in an exported program.
    exponents = [named.pop(name) for name in list(named) if name.endswith("raw_exponent")]
    scales = [named.pop(name) for name in list(named) if name.endswith("log_scale")]
    groups: list[dict[str, Any]]
    if settings.optimizer == "adam":
        # Pretrained weights come in any size, so each tensor's steps are a share of its own.
        sizes = {p: max(float(p.detach().square().mean().sqrt()), 0.01) for p in named.values()}
        groups = [{"params": [p], "lr": rate * size} for p, size in sizes.items()]
        groups.append({"params": exponents, "lr": rate})
        # A converted PoLU starts as ReLU, and its scale has far to go before that changes.
        groups.append({"params": scales, "lr": _SCALE_RATE})
        return [torch.optim.AdamW(groups, rate, weight_decay=decay, fused=True)]
    # Adam moves an exponent by its full rate at every step. Given the rate of the other vectors,
    # most exponents sink to their floor, where PoLU is a step and every rounding error shows.
    groups = [
        {"params": [p for p in named.values() if p.dim() != 4] + scales},
        {"params": exponents, "lr": rate / 32 / settings.epochs},
    ]
    kernels = [p for p in named.values() if p.dim() == 4]
    adam = torch.optim.Adam(groups, rate / 4, foreach=True)
    return [Muon(kernels, rate, decay), adam] if kernels else [adam]
