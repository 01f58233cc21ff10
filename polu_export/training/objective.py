"""The loss of a batch and its count of wrong answers, as one module to compile."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from polu_export.models.copying import copy_module
from polu_export.models.devices import move
from polu_export.models.nin import NIN
from polu_export.package.contract import LUMA
from polu_export.training.augment import crop_and_flip
from polu_export.training.settings import Settings
from polu_ops.module import PoLU

_GREY = 0.45  # what pads a picture whose preprocessing is out of our reach


class Objective(nn.Module):
    def __init__(self, model: nn.Module, settings: Settings, bfloat16: bool) -> None:
        super().__init__()
        self.model, self.settings, self.in_bfloat16 = model, settings, bfloat16
        contract = settings.contract
        self.is_grey, self.gives_odds = contract.shape[0] == 1, contract.values == "probabilities"
        self.shift, self.trim = (
            round(pixels * min(contract.shape[1:]) / 32)
            for pixels in (settings.shift, settings.trim)
        )
        self.layout, self.trimmed = torch.channels_last, False
        self.layers = list(model.features) if isinstance(model, NIN) else []
        for i, layer in enumerate(self.layers):
            # An increasing activation can wait until after the max pool, for a quarter of the work.
            if isinstance(layer, nn.MaxPool2d) and _is_increasing(self.layers[i - 1]):
                self.layers[i - 1], self.layers[i] = layer, self.layers[i - 1]

    def forward(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(self.floats(pixels))
        return self.loss(logits, labels), (logits.argmax(1) != labels).sum()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(
            logits, labels, label_smoothing=self.settings.label_smoothing
        )

    def floats(self, pixels: Tensor) -> Tensor:
        x = pixels / 255
        return (x * x.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True) if self.is_grey else x

    def autocast(self) -> Any:
        device = next(self.model.parameters()).device.type
        return torch.autocast(device, torch.bfloat16, enabled=self.in_bfloat16)

    def logits(self, x: Tensor) -> Tensor:
        if isinstance(self.model, NIN):
            x = self._augmented(self.model.preprocess(x))
            with self.autocast():
                for layer in self.layers:
                    x = layer(x)
            return self.model.head(x.float())
        with self.autocast():
            output: Tensor = self.model(self._augmented(x - _GREY) + _GREY).float()
        return output.clamp(min=1e-30).log() if self.gives_odds else output

    def _augmented(self, x: Tensor) -> Tensor:
        if self.training and self.trimmed:
            x = crop_and_flip(x, 0, self.trim, self.settings.flip)
        elif self.training and self.settings.augment:
            x = crop_and_flip(x, self.shift, flip=self.settings.flip)
        return x.contiguous(memory_format=self.layout)

    def saved_bytes(self, batch: int) -> int:
        """What a step keeps for its backward pass, worked out without any memory; 0 if unknown."""
        sizes = []
        with suppress(Exception), torch.enable_grad():
            ghost = move(copy_module(self.model), "meta")
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t: sizes.append(t.numel()), torch.as_tensor
            ):
                ghost(torch.empty(batch, *self.settings.contract.shape, device="meta"))
        return sum(sizes) * (2 if self.in_bfloat16 else 4)


def _is_increasing(layer: nn.Module) -> bool:
    if isinstance(layer, PoLU):
        return layer.variant == "signed"
    return isinstance(layer, nn.ReLU | nn.LeakyReLU | nn.ELU)
