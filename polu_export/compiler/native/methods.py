"""Which way to compute a convolution. CPUs share the weights, so one estimate serves them all."""

import math
from dataclasses import dataclass

from polu_export.compiler.native.specs import LANES, PACK, Shape, Sliding, round_up

_PRODUCTS_PER_CYCLE = 16  # in float32
_WEIGHT_BYTES_PER_CYCLE = 16  # from beyond the core's own caches
_FEWEST_TILES = 6  # With fewer, the products wait for their weights.


@dataclass(frozen=True, order=True)
class Method:
    cycles: float
    dtype: str
    step: int | None  # of Winograd's tiles, or None for the direct way


def fastest(
    dtype: str, window: Sliding, depth: int, shape: Shape, may_transform: bool = True
) -> Method:
    """`depth` is how many input channels each output sees."""
    outputs, height, width = round_up(shape[0], LANES), *shape[1:]

    def products(terms: int, places: int) -> float:
        cycles_per_weight = places / _PRODUCTS_PER_CYCLE + 4 / _WEIGHT_BYTES_PER_CYCLE
        return terms * depth * outputs * cycles_per_weight / PACK[dtype]

    methods = [Method(products(math.prod(window.taps), height * width), dtype, None)]
    plain = window.strides == window.dilations == (1, 1) and window.taps in ((3, 3), (5, 5))
    # Eight bits leave no room for the transforms' growth.
    if plain and may_transform and dtype != "uint8":
        for step in (2, 4):
            side = step + window.taps[0] - 1
            tiles = math.ceil(height / step) * math.ceil(width / step)
            values = round_up(depth, LANES) * side**2 * (side + 6) + outputs * side * (
                step * (side + step) + 2 * side
            )
            cycles = products(side**2, max(tiles, _FEWEST_TILES)) + tiles * values / 16
            methods.append(Method(cycles, dtype, step))
    return min(methods, key=lambda method: method.cycles)
