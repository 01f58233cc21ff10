"""Preprocessing as modules, so that it is saved and exported with the weights."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from polu_export.models.architecture import Architecture


class Pixels(Protocol):
    """uint8 images: a tensor, or anything else that can be read in parts."""

    def __len__(self) -> int: ...

    def split(self, size: int, /) -> Iterable[Tensor]: ...


class Standardize(nn.Module):
    """Subtract a mean and divide by a standard deviation, channel by channel."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], rank: int = 4) -> None:
        super().__init__()
        shape = [-1] + [1] * (rank - 2)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).reshape(shape))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).reshape(shape))

    def fit(self, pixels: Pixels) -> None:
        levels = torch.arange(256, dtype=torch.float64) / 255
        counts = torch.zeros(3, 256, dtype=torch.int64)
        for chunk in pixels.split(64):
            counts += torch.stack(
                [plane.flatten().bincount(minlength=256) for plane in chunk.unbind(1)]
            ).cpu()
        for channel, shares in enumerate(counts / counts[0].sum().item()):
            mean = (shares * levels).sum()
            self.mean[channel] = mean
            self.std[channel] = (shares * (levels - mean) ** 2).sum().sqrt().clamp(min=1 / 255)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Contrast(nn.Module):
    """Give each image mean 0 and the contrast of a 32x32 image of norm 55."""

    def __init__(self) -> None:
        super().__init__()
        self.contrast: float = 55 / 3072**0.5
        # Less than one grey level of contrast is rounding error, and must not be amplified.
        self.least = 1 / 255

    def fit(self, pixels: Pixels) -> None:
        """Each image is its own measure: there is nothing to learn."""

    def forward(self, x: Tensor) -> Tensor:
        x = x - x[:, :1, :1, :1]  # Makes a flat image exactly zero in any order of summation.
        x = x - x.mean((1, 2, 3), keepdim=True)
        spread = (x * x).mean((1, 2, 3), keepdim=True).sqrt()
        return x * (spread.clamp(min=self.least).reciprocal() * self.contrast)


class Whiten(nn.Module):
    """Contrast normalisation, then ZCA with 0.1 added to the eigenvalues."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.contrast = Contrast()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("matrix", torch.eye(features))

    def fit(self, pixels: Pixels) -> None:
        mean, moment = _moments(pixels, lambda x: self.contrast(x).flatten(1), self.mean.device)
        values, vectors = torch.linalg.eigh(moment - mean.outer(mean))
        self.mean.copy_(mean)
        self.matrix.copy_(vectors * (values.clamp(min=0) + 0.1).rsqrt() @ vectors.T)

    def forward(self, x: Tensor) -> Tensor:
        rows: Tensor = (self.contrast(x).flatten(1) - self.mean) @ self.matrix
        return rows.reshape(-1, x.shape[1], x.shape[2], x.shape[3])


class PixelWhiten(nn.Module):
    """Contrast normalisation and ZCA that keep the scale of pixels from 0 to 255.

    PoLU bends at 1 whatever its input's size, so the scale decides which function is trained.
    """

    mean: Tensor
    matrix: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.least_contrast, self.least_root = 40.0, 10.0
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("matrix", torch.eye(features))

    def fit(self, pixels: Pixels) -> None:
        device = self.mean.device
        total = sum(chunk.to(device).sum(0).flatten() for chunk in pixels.split(2048))
        self.mean.copy_(torch.as_tensor(total) / len(pixels))
        contrast = _moments(pixels, lambda x: self._centred(x)[1], device)[0]
        values, vectors = torch.linalg.eigh(_moments(pixels, self._evened, device)[1])
        roots = contrast * values.clamp(min=0).sqrt()
        gains = roots.square().mean().sqrt() / roots.clamp(min=self.least_root)
        self.matrix.copy_(vectors * (contrast * gains) @ vectors.T)

    def _centred(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each image as a row, less the mean image and its own mean, and its deviation."""
        rows = x.flatten(1) * 255 - self.mean
        rows = rows - rows.mean(1, keepdim=True)
        return rows, (rows * rows).mean(1, keepdim=True).sqrt()

    def _evened(self, x: Tensor) -> Tensor:
        rows, deviation = self._centred(x)
        return rows / deviation.clamp(min=self.least_contrast)

    def forward(self, x: Tensor) -> Tensor:
        return (self._evened(x) @ self.matrix).reshape(-1, x.shape[1], x.shape[2], x.shape[3])


def _moments(
    pixels: Pixels, to_rows: Callable[[Tensor], Tensor], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The mean of the images' rows, and of each row's outer product with itself."""
    mean = moment = torch.zeros((), dtype=torch.float64, device=device)
    for chunk in pixels.split(2048):
        rows = to_rows(chunk.to(device) / 255)
        mean = mean + rows.sum(0).double() / len(pixels)
        moment = moment + (rows.T @ rows).double() / len(pixels)
    return mean, moment


def build_preprocessing(
    architecture: Architecture,
) -> Standardize | Contrast | Whiten | PixelWhiten:
    features = 3 * architecture.size[0] * architecture.size[1]
    match architecture.preprocessing:
        case "standardize":
            return Standardize([0.5] * 3, [0.25] * 3)
        case "contrast":
            return Contrast()
        case "zca":
            return Whiten(features)
        case "pixel-zca":
            return PixelWhiten(features)
