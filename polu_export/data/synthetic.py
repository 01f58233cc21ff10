"""Made-up inputs with the statistics of photographs."""

import math

import numpy as np

from polu_export.data.transform import to_unit_range
from polu_export.util.arrays import Array, Floats


def for_layers(inputs: Floats) -> Floats:
    """The few of them on which every layer is compared."""
    return inputs[: max(1, 4 * 3 * 32 * 32 // inputs[0].size)]


def synthetic_inputs(shape: tuple[int, ...], seed: int = 0) -> Floats:
    """32 inputs in 0 to 1, or as few as 3 when they are large.

    Images get a 1/f spectrum, channels that are alike but never equal, and a wide spread of
    brightness and contrast, so that every channel of a network sees both signs.
    """
    count = int(np.clip(2**20 // math.prod(shape), 3, 32))
    random = np.random.default_rng(seed)
    noise: Array = random.standard_normal((count, *shape), np.float32)
    if len(shape) == 3 and min(shape[1:]) > 1:
        frequency = np.hypot(np.fft.fftfreq(shape[1])[:, None], np.fft.rfftfreq(shape[2]))
        noise = 0.5 * noise + noise[:, :1]
        noise = np.fft.irfft2(np.fft.rfft2(noise) / (frequency + 0.02) ** 1.2, shape[1:])
    each = (count,) + (1,) * len(shape)
    contrast = random.uniform(0.1, 0.35, each) / noise.std()
    values = random.uniform(0.3, 0.7, each) + contrast * noise
    folded = 1 - np.abs(values % 2 - 1)  # Clipping would leave flat areas, whose errors add up.
    return to_unit_range(np.rint(folded * 255).astype(np.uint8))
