"""Weights in the order in which kernels read them, and in 16 bits."""

import numpy as np

from polu_export.compiler.native.precisions import SHORTS, Precision
from polu_export.compiler.native.specs import LANES, round_up
from polu_export.util.arrays import Array


def pack(weights: Array, precision: Precision) -> Array:
    """[outputs, taps, depth] as [outputs / 16, taps, depth / count, 16, count], padded with 0."""
    (outputs, taps, depth), count = weights.shape, precision.pack
    room = ((0, round_up(outputs, LANES) - outputs), (0, 0), (0, round_up(depth, count) - depth))
    split = np.pad(weights, room).reshape(-1, LANES, taps, round_up(depth, count) // count, count)
    return split.transpose(0, 2, 3, 1, 4).astype(precision.weight)


def merge_groups(kernel: Array, groups: int) -> tuple[Array, int]:
    """Join groups, with zeros between them, until each has whole vectors of outputs."""
    size, depth = len(kernel) // groups, kernel.shape[1]
    fitting = (n for n in range(1, groups) if groups % n == 0 and n * size % LANES == 0)
    joined = next(fitting, groups)
    merged = np.zeros((len(kernel), joined * depth, *kernel.shape[2:]), kernel.dtype)
    for group in range(groups):
        rows, first = slice(group * size, (group + 1) * size), group % joined * depth
        merged[rows, first : first + depth] = kernel[rows]
    return merged, groups // joined


def round_to_shorts(weights: Array, bound: float, by_length: bool = False) -> tuple[Array, Array]:
    """Integers and their steps, such that no sum along the last axis can overflow 32 bits.

    `bound` is the largest input or, `by_length`, the length of all of them as a vector.
    """
    sizes, order = np.abs(weights).astype(np.float64), 1 + by_length
    room = (
        SHORTS.largest_sum // bound - weights.shape[-1] ** (1 / order) / 2
    )  # A half each, for rounding.
    step = np.maximum(
        sizes.max(axis=-1) / SHORTS.high, np.linalg.norm(sizes, order, -1) / room
    ).clip(1e-30)
    return np.rint(weights / step[..., None]).astype(np.int16), step
