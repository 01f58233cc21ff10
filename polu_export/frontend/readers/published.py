"""A library's own preprocessing as our contract, found by showing it pictures.

Each family of models reads its configuration in its own way. Whatever we record has been seen to
give the library's own input.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from PIL import Image

from polu_export.data import INTERPOLATIONS
from polu_export.data.transform import Transform
from polu_export.frontend.facts import Facts
from polu_export.frontend.hints import Hints
from polu_export.util.arrays import Floats

_MEAN_ERROR = 0.5  # grey levels: torchvision's own resizing rounds a little differently


def learn_preprocessing(
    process: Callable[[Image.Image], Floats], sides: Sequence[int], hints: Hints
) -> Facts:
    """`sides` are the shorter sides that the library may resize to."""
    black, white, red = (
        process(Image.new("RGB", (300, 300), c)) for c in ("black", "white", "red")
    )
    centre = np.s_[
        :, black.shape[1] // 2, None, black.shape[2] // 2, None
    ]  # The edge may be padding.
    low, span = black[centre].astype(float), (white - black)[centre].astype(float)
    grey, bgr = len(black) == 1, bool(((red[centre] - low) / span).argmax() == 2)
    order = slice(None, None, -1 if bgr else 1)
    mean, std = (
        tuple(np.round(v, 6).ravel().tolist()[order]) for v in (-low / span + 0.0, 1 / span)
    )
    facts = Facts(shape=black.shape, unit_range=True, mean=mean, std=std, bgr=bgr)

    crop = (black.shape[1], black.shape[2])
    for side in sorted(side for side in {*sides, min(crop)} if side >= min(crop)):
        shown = [(picture, process(picture)) for picture in _pictures(side, grey)]
        if any(seen.shape != black.shape for _, seen in shown):
            continue
        pixels = [(picture, (255 * (seen - low) / span)[order]) for picture, seen in shown]
        for stretch, name, down in product((False, True), INTERPOLATIONS, (False, True)):
            transform = Transform.of(crop, side, stretch, name, down)
            if all(np.abs(transform.read(p) - seen).mean() < _MEAN_ERROR for p, seen in pixels):
                return replace(facts, transform=transform)
    if not (hints.resize or hints.stretch):
        raise ValueError(
            "its preprocessing is no resize and centre crop; pass --resize or --stretch"
        )
    return facts


def _pictures(side: int, grey: bool) -> Iterator[Image.Image]:
    """Noise, wide and tall. Resized to `side`, the margins take every remainder of 4.

    Only at a remainder of 3 does rounding half a margin down differ from rounding it to even.
    """
    random, short = np.random.default_rng(0), side * 5 // 4
    for long in range(short * 4 // 3, short * 4 // 3 + 6):
        noise = random.integers(0, 256, (short // 2, long // 2, 1 if grey else 3), np.uint8)
        wide = Image.fromarray(noise.repeat(3 if grey else 1, 2))
        wide = wide.resize((long, short), Image.Resampling.NEAREST)
        yield from (wide, wide.transpose(Image.Transpose.TRANSPOSE))
