"""A model with its optimisers, on its hardware."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from polu_export.models.modes import set_mode
from polu_export.models.nin import NIN
from polu_export.training.hardware import Hardware
from polu_export.training.objective import Objective
from polu_export.training.optimizers import build_optimizers
from polu_export.training.settings import Settings
from polu_ops.module import polu_layers

Batches = Iterable[tuple[Tensor, Tensor]]


class Stepper:
    def __init__(
        self, model: nn.Module, settings: Settings, hardware: Hardware, compiled: bool
    ) -> None:
        self.objective = Objective(model, settings, hardware.bfloat16)
        if not isinstance(model, NIN) and not self._takes_channels_last(hardware.device):
            self.objective.layout = torch.contiguous_format
        for kernel in (p for p in model.parameters() if p.dim() == 4):
            kernel.data = kernel.data.contiguous(memory_format=self.objective.layout)
        self.optimizers = build_optimizers(model, settings)
        self._polus = polu_layers(model)
        self._norms = [m for m in model.modules() if isinstance(m, _BatchNorm)]
        self._frozen = settings.freeze_norms
        self._train()
        self._forward: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = self.objective
        if hardware.processes > 1:
            self._forward = nn.parallel.DistributedDataParallel(
                self.objective, find_unused_parameters=not isinstance(model, NIN)
            )
        if compiled:
            # One small batch cannot keep a GPU busy unless its launches are replayed as a graph.
            replay = hardware.device.type == "cuda" and hardware.processes == 1
            mode = "reduce-overhead" if replay else None
            self._forward = torch.compile(self._forward, dynamic=False, mode=mode)

    def _takes_channels_last(self, device: torch.device) -> bool:
        """That layout is faster, but a network that uses `view` may refuse it."""
        shape = (2, 3, *self.objective.settings.contract.shape[1:])
        pixels = torch.zeros(shape, dtype=torch.uint8, device=device)
        try:
            set_mode(self.objective, training=False)
            self.objective(pixels, pixels[:, 0, 0, 0].long())[0].backward()
        except RuntimeError:
            return False
        finally:
            self.objective.zero_grad()
        return True

    def _train(self) -> None:
        set_mode(self.objective, training=True)
        for norm in self._norms:
            norm.training = not self._frozen

    def load_optimizers(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            pairs = zip(optimizer.param_groups, state["param_groups"], strict=True)
            groups = [{"full_lr": own["full_lr"]} | saved for own, saved in pairs]
            optimizer.load_state_dict(state | {"param_groups": groups})

    def step(self, pixels: Tensor, labels: Tensor, progress: float) -> Tensor:
        """Update the weights. Gives the loss and the error rate without waiting for the device."""
        settings = self.objective.settings
        self.objective.trimmed = settings.trims(progress)
        loss, wrong = self._forward(pixels, labels)
        self.objective.trimmed = False
        loss.backward()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["full_lr"] * settings.rate(progress)
            optimizer.step()
            optimizer.zero_grad()
        for layer in self._polus:
            layer.project()
        return torch.stack([loss.detach(), wrong / len(labels)])

    @torch.no_grad()
    def refresh_norms(self, batches: Batches) -> None:
        """Batch norm's running averages lag behind the weights, far behind in a short run."""
        if self._frozen or not self._norms:
            return
        momenta = [norm.momentum for norm in self._norms]
        set_mode(self.objective, training=False)
        self.objective.training = True  # Augmented images, and no dropout.
        for norm in self._norms:
            norm.reset_running_stats()
            norm.training, norm.momentum = True, None
        for batch in batches:
            self.objective(*batch)
        for norm, momentum in zip(self._norms, momenta, strict=True):
            norm.momentum = momentum
        self._train()

    @torch.no_grad()
    def error(self, batches: Batches) -> float:
        """Top-1 error in percent."""
        set_mode(self.objective, training=False)
        counts = [(self.objective(pixels, labels)[1], len(labels)) for pixels, labels in batches]
        self._train()
        return 100 * int(sum(wrong for wrong, _ in counts)) / sum(count for _, count in counts)
