"""Network in Network."""

from collections import OrderedDict

import msgspec
import torch
from torch import Tensor, nn

from polu_export.models.architecture import Architecture, read_architecture
from polu_export.models.preprocessing import build_preprocessing
from polu_ops.module import PoLU

# (kernel, channels at width 1) of each convolution
CONVOLUTIONS = ((5, 192), (1, 160), (1, 96), (5, 192), (1, 192), (1, 192), (3, 192), (1, 192))


class NIN(nn.Module):
    """Takes RGB images in 0 to 1 and gives logits."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.preprocess = build_preprocessing(architecture)
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        overhang = not architecture.whole_windows
        pools = {
            3: nn.MaxPool2d(3, 2, ceil_mode=overhang),
            6: nn.AvgPool2d(3, 2, ceil_mode=overhang, count_include_pad=False),
        }
        channels = 3
        for i, (kernel, full_width) in enumerate(CONVOLUTIONS, start=1):
            previous, channels = channels, max(2, round(full_width * architecture.width))
            layers[f"conv{i}"] = _convolution(previous, channels, kernel, architecture)
            if architecture.batch_norm:
                layers[f"norm{i}"] = nn.BatchNorm2d(channels)
            layers[f"act{i}"] = _activation(channels, architecture)
            if i in pools:
                layers[f"pool{i // 3}"] = pools[i]
                layers[f"drop{i // 3}"] = nn.Dropout(architecture.dropout)
        self.features = nn.Sequential(layers)
        self.classifier = nn.Linear(channels, len(architecture.classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(self.preprocess(x)))

    def head(self, features: Tensor) -> Tensor:
        logits: Tensor = self.classifier(features.mean((2, 3)))
        return logits

    def get_extra_state(self) -> Tensor:
        """The architecture as JSON in a tensor, so that even a bare state dict describes itself."""
        return torch.tensor(list(msgspec.json.encode(self.architecture)), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        saved = decode_architecture(state).activation
        if saved != self.architecture.activation:  # ReLU and ELU have no weights to tell them by.
            raise ValueError(f"these weights are for {saved}, not {self.architecture.activation}")


def decode_architecture(extra_state: Tensor) -> Architecture:
    return read_architecture(msgspec.json.decode(bytes(extra_state.to(torch.uint8).tolist())))


def _convolution(inputs: int, outputs: int, kernel: int, architecture: Architecture) -> nn.Conv2d:
    layer = nn.Conv2d(
        inputs, outputs, kernel, padding=kernel // 2, bias=not architecture.batch_norm
    )
    # Rectifiers halve the variance; PoLU and ELU keep the negative half.
    keeps_variance = architecture.activation in ("polu", "elu") or architecture.batch_norm
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear" if keeps_variance else "relu")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def _activation(channels: int, architecture: Architecture) -> nn.Module:
    match architecture.activation:
        case "polu":
            layer = PoLU(
                channels if architecture.exponents == "channel" else 1,
                architecture.exponent,
                variant=architecture.variant,
                learnable=architecture.exponents != "fixed",
                max_slope=architecture.max_slope,
                scale=architecture.scale,
            )
            if layer.log_scale is not None:
                layer.log_scale.requires_grad_(architecture.learns_scale)
            return layer
        case "relu":
            return nn.ReLU()
        case "leaky-relu":
            return nn.LeakyReLU(0.01)
        case "prelu":
            return nn.PReLU(channels)
        case "elu":
            return nn.ELU()
        case "gelu":
            return nn.GELU()
