"""One step of training: augment, forward, backward, update."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from polu_export.models.nin import NIN
from polu_export.training.hardware import Hardware
from polu_export.training.optimizers import build_optimizers
from polu_export.training.recipe import Settings
from polu_ops.module import PoLU


def augment(images: Tensor, shift: int) -> Tensor:
    """Pad with zeros, crop at random and mirror half of the images, in one gather."""
    count, _, height, width = images.shape
    device = images.device
    top, left = torch.randint(2 * shift + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, [shift] * 4).permute(0, 2, 3, 1)
    which = torch.arange(count, device=device)
    return padded[which[:, None, None], rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


class Objective(nn.Module):
    """The loss of a batch and its count of wrong answers, as one module to compile."""

    def __init__(self, model: NIN, settings: Settings, bfloat16: bool) -> None:
        super().__init__()
        self.model, self.settings, self.in_bfloat16 = model, settings, bfloat16
        self.shift = round(settings.shift * min(model.architecture.size) / 32)
        self.layers = list(model.features)
        for i, layer in enumerate(self.layers):
            # An increasing activation can wait until after the max pool, for a quarter of the work.
            if isinstance(layer, nn.MaxPool2d) and _is_increasing(self.layers[i - 1]):
                self.layers[i - 1], self.layers[i] = layer, self.layers[i - 1]

    def forward(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        x = self.model.preprocess(pixels / 255)
        if self.training and self.settings.augment:
            x = augment(x, self.shift)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.in_bfloat16):
            x = x.contiguous(memory_format=torch.channels_last)
            for layer in self.layers:
                x = layer(x)
        logits = self.model.head(x.float())
        loss = functional.cross_entropy(
            logits, labels, label_smoothing=self.settings.label_smoothing
        )
        return loss, (logits.argmax(1) != labels).sum()


def _is_increasing(layer: nn.Module) -> bool:
    if isinstance(layer, PoLU):
        return layer.variant == "signed"
    return isinstance(layer, nn.ReLU | nn.LeakyReLU | nn.ELU)


class Stepper:
    """A model with its optimisers, on its hardware."""

    def __init__(self, model: NIN, settings: Settings, hardware: Hardware, compiled: bool) -> None:
        model.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.objective = Objective(model, settings, hardware.bfloat16)
        self.optimizers = build_optimizers(model, settings)
        self._rates = [(group, group["lr"]) for o in self.optimizers for group in o.param_groups]
        self._exponents = [m for m in model.modules() if isinstance(m, PoLU)]
        self._forward: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = self.objective
        if hardware.processes > 1:
            self._forward = nn.parallel.DistributedDataParallel(self.objective)
        if compiled:
            # One small batch cannot keep a GPU busy unless its launches are replayed as a graph.
            replay = hardware.device.type == "cuda" and hardware.processes == 1
            mode = "reduce-overhead" if replay else None
            self._forward = torch.compile(self._forward, dynamic=False, mode=mode)

    def load_optimizers(self, states: list[dict[str, object]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self._rates = [(group, rate) for group, (_, rate) in zip(groups, self._rates, strict=True)]

    def step(self, pixels: Tensor, labels: Tensor, rate: float) -> Tensor:
        """Update the weights. Gives the loss and the error rate without waiting for the device."""
        for group, full_rate in self._rates:
            group["lr"] = full_rate * rate
        loss, wrong = self._forward(pixels, labels)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for layer in self._exponents:
            layer.project()
        return torch.stack([loss.detach(), wrong / len(labels)])

    @torch.no_grad()
    def error(self, pixels: Tensor, labels: Tensor, batch: int) -> float:
        """Top-1 error in percent."""
        self.objective.eval()
        pairs = zip(pixels.split(batch), labels.split(batch), strict=True)
        wrong = torch.stack([self.objective(*pair)[1] for pair in pairs]).sum()
        self.objective.train()
        return 100 * int(wrong) / len(labels)
