"""The optimisers of the two recipes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from polu_export.training.recipe import Settings
from polu_ops.module import PoLU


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
            for kernel in group["params"]:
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
    rate, decay = settings.learning_rate, settings.weight_decay
    parameters = list(model.parameters())
    if settings.optimizer == "sgd":
        return [torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=decay, foreach=True)]
    exponents = {id(m.raw_exponent) for m in model.modules() if isinstance(m, PoLU)}
    # Adam moves an exponent by its full rate at every step. Given the rate of the other vectors,
    # most exponents sink to their floor, where PoLU is a step and every rounding error shows.
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.dim() != 4 and id(p) not in exponents]},
        {
            "params": [p for p in parameters if id(p) in exponents],
            "lr": rate / 32 / settings.epochs,
        },
    ]
    return [
        Muon([p for p in parameters if p.dim() == 4], rate, decay),
        torch.optim.Adam(groups, rate / 4, foreach=True),
    ]
