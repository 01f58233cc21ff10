"""Weights in the order in which kernels read them, and in 16 bits."""

import math

import numpy as np

from polu_export.compiler.native.precisions import SHORTS, Precision
from polu_export.compiler.native.specs import LANES, Pair, round_up
from polu_export.util.arrays import Array


def pack(weights: Array, precision: Precision) -> Array:
    """[outputs, taps, depth] as [outputs / 16, taps, depth / count, 16, count], padded with 0."""
    (outputs, taps, depth), count = weights.shape, precision.pack
    room = ((0, round_up(outputs, LANES) - outputs), (0, 0), (0, round_up(depth, count) - depth))
    split = np.pad(weights, room).reshape(-1, LANES, taps, round_up(depth, count) // count, count)
    return split.transpose(0, 2, 3, 1, 4).astype(precision.weight)


def merge_groups(kernel: Array, groups: int) -> tuple[Array, Pair | None]:
    """Join groups, with zeros between them, until each has whole vectors of outputs.

    Also gives each one's outputs and inputs, if there are several. A last one that has fewer reads
    as many inputs as the others, and so starts earlier.
    """
    size, depth = len(kernel) // groups, kernel.shape[1]
    joined = min(groups, LANES // math.gcd(LANES, size))
    merged = np.zeros((len(kernel), joined * depth, *kernel.shape[2:]), kernel.dtype)
    for group in range(groups):
        first = (group - min(group // joined * joined, groups - joined)) * depth
        rows = slice(group * size, (group + 1) * size)
        merged[rows, first : first + depth] = kernel[rows]
    return merged, (joined * size, joined * depth) if joined < groups else None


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
