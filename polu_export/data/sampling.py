"""Resizing as OpenCV does: each output pixel reads a few neighbours, however much it shrinks."""

import numpy as np
from numpy.typing import NDArray

from polu_export.data import Interpolation
from polu_export.util.arrays import Array

# The pixels that each filter reads along one axis, and OpenCV's name for it.
FILTERS: dict[Interpolation, tuple[int, str]] = {
    "nearest": (1, "INTER_NEAREST"),
    "bilinear": (2, "INTER_LINEAR"),
    "bicubic": (4, "INTER_CUBIC"),
    "lanczos": (8, "INTER_LANCZOS4"),
}
CUBIC = -0.75  # Pillow's is -0.5.


def sample(
    image: NDArray[np.uint8],
    size: tuple[int, int],
    window: tuple[slice, slice],
    name: Interpolation,
) -> NDArray[np.uint8]:
    """The `window` of an image of [height, width, channels] that is resized to `size`."""
    values: Array = image
    for length, part in zip(size, window, strict=True):  # Each round swaps the two axes.
        places, weights = _taps(len(values), length, np.arange(length)[part], FILTERS[name][0])
        terms = (values[at] * w[:, None, None] for at, w in zip(places.T, weights.T, strict=True))
        values = np.swapaxes(sum(terms), 0, 1)
    pixels: NDArray[np.uint8] = np.floor(values + 0.5).clip(0, 255).astype(np.uint8)
    return pixels


def _taps(before: int, after: int, outputs: Array, count: int) -> tuple[Array, Array]:
    """For each output, the places that it reads and their weights."""
    step = 1 / (after / before)  # Rounded as OpenCV rounds it.
    if count == 1:
        places = (outputs * step).astype(int)[:, None]
        return places.clip(0, before - 1), np.ones(places.shape, np.float32)
    centres = (outputs[:, None] + 0.5) * step - 0.5
    places = np.floor(centres).astype(int) + np.arange(count) - (count // 2 - 1)
    d = np.abs(places - centres)
    if count == 2:
        weights = 1 - d
    elif count == 4:
        near = ((CUBIC + 2) * d - (CUBIC + 3)) * d**2 + 1
        weights = np.where(d < 1, near, CUBIC * (((d - 5) * d + 8) * d - 4))
    else:
        weights = np.sinc(d) * np.sinc(d / 4)
    return places.clip(0, before - 1), (weights / weights.sum(1, keepdims=True)).astype(np.float32)
