"""A library's own preprocessing as our contract, found by showing it pictures.

Each family of models reads its configuration in its own way. Whatever we record has been seen to
give the library's own input.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from PIL import Image

from polu_export.data import INTERPOLATIONS
from polu_export.data.transform import Transform
from polu_export.frontend.hints import Hints
from polu_export.frontend.source import Source
from polu_export.util.arrays import Floats

# Widths and heights whose margins come out odd and even, so that the crop's rounding shows.
_SIZES = ((331, 250), (250, 333), (336, 250), (250, 338), (341, 250), (250, 344))
_MEAN_ERROR = 0.5  # grey levels: torchvision's own resizing rounds a little differently


def learn_preprocessing(
    source: Source, process: Callable[[Image.Image], Floats], sides: Sequence[int], hints: Hints
) -> Source:
    """`sides` are the shorter sides that the library may resize to."""
    black, white = (process(Image.new("RGB", (300, 300), colour)) for colour in ("black", "white"))
    low, span = black[:, :1, :1].astype(float), (white - black)[:, :1, :1].astype(float)
    mean, std = (tuple(np.round(v, 6).ravel().tolist()) for v in (-low / span + 0.0, 1 / span))
    source = replace(source, shape=black.shape, unit_range=True, mean=mean, std=std)

    random, crop = np.random.default_rng(0), (black.shape[1], black.shape[2])
    grey = len(black) == 1
    noise = (
        random.integers(0, 256, (h // 2, w // 2, 1 if grey else 3), np.uint8) for w, h in _SIZES
    )
    pictures = [
        Image.fromarray(pixels.repeat(3 if grey else 1, 2)).resize(size, Image.Resampling.NEAREST)
        for pixels, size in zip(noise, _SIZES, strict=True)
    ]
    wanted = [process(picture) for picture in pictures]
    possible = sorted(side for side in {*sides, min(crop)} if side >= min(crop))
    for side, stretch, name, down in product(
        possible, (False, True), INTERPOLATIONS, (False, True)
    ):
        transform = Transform.of(crop, side, stretch, name, down)
        if all(
            seen.shape == black.shape
            and np.abs(transform.read(picture) - 255 * (seen - low) / span).mean() < _MEAN_ERROR
            for picture, seen in zip(pictures, wanted, strict=True)
        ):
            return replace(source, transform=transform)
    red = process(Image.new("RGB", (300, 300), "red"))
    if not grey and (red - low)[0, 0, 0] / span[0, 0, 0] < 0.5:
        raise ValueError("its preprocessing reorders the colours; wrap it in a module that does so")
    if not (hints.resize or hints.stretch):
        raise ValueError(
            "its preprocessing is no resize and centre crop; pass --resize or --stretch"
        )
    return source
