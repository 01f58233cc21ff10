"""Which way to compute a convolution. CPUs share the weights, so one estimate serves them all."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from polu_export.compiler.native.precisions import Precision
from polu_export.compiler.native.specs import LANES, Shape, Sliding, round_up

_PRODUCTS_PER_CYCLE = 16  # in float32
_WEIGHT_BYTES_PER_CYCLE = 16  # from beyond the core's own caches
_MEASURING = 12  # operations for each input
_FEWEST_TILES = 6  # With fewer, the products wait for their weights.


class Method(NamedTuple):
    precision: Precision
    step: int | None  # of Winograd's tiles, or None for the direct way


def fastest(
    choices: Sequence[Precision],
    window: Sliding,
    depth: int,
    shape: Shape,
    may_transform: bool,
    measured: int = 0,
) -> Method:
    """`depth` is how many input channels each output sees.

    For integers, so many inputs must first be `measured`.
    """
    outputs, height, width = round_up(shape[0], LANES), *shape[1:]

    def cycles(method: Method) -> float:
        terms, places, transforms = math.prod(window.taps), height * width, 0
        if step := method.step:
            side, tiles = step + window.taps[0] - 1, -(-height // step) * -(-width // step)
            terms, places = side**2, max(tiles, _FEWEST_TILES)
            back = outputs * side * (step * (side + step) + 2 * side)
            transforms = tiles * (round_up(depth, LANES) * side**2 * (side + 6) + back)
        per_weight = places / _PRODUCTS_PER_CYCLE + 4 / _WEIGHT_BYTES_PER_CYCLE
        transforms += _MEASURING * measured * (method.precision.pack > 1)
        return terms * depth * outputs * per_weight / method.precision.pack + transforms / 16

    plain = window.strides == window.dilations == (1, 1) and window.taps in ((3, 3), (5, 5))
    steps = (None, 2, 4) if plain and may_transform else (None,)
    return min((Method(p, s) for p in choices for s in steps if p.transforms or not s), key=cycles)
