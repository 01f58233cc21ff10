"""A layer's input as integers: in steps that calibration has fixed, or that each picture sets."""

import math
from dataclasses import dataclass

import numpy as np

from polu_export.compiler.native.cores.across import Across
from polu_export.compiler.native.nodes import Node, apply, compute, in_order
from polu_export.compiler.native.operators.reductions import reduce_node
from polu_export.compiler.native.precisions import BYTES, SHORTS, Precision
from polu_export.util.arrays import Array

_LEAST = 1e-30  # so that zeros have a step
_MIDDLE = 128  # of a byte
SLACK = 2.5  # how many times as long as a usual pixel the longest is


@dataclass(frozen=True)
class Coded:
    """A code stands for `(code - node.zero) * scale * unit`."""

    node: Node
    scale: Array  # one, or one for each channel
    unit: Node | None = None  # for each pixel, or for all
    longest: float = 0  # of a pixel's codes as a vector, if the unit bounds that


def bound(x: Node) -> float:
    """The largest size that its values can have: infinite, unless it is clipped at both ends."""
    ends = {}
    while x.kind in ("Min", "Max") and x.kind not in ends and x.inputs[1].array is not None:
        ends[x.kind], x = float(np.abs(x.inputs[1].array).max()), x.inputs[0]
    return max(*ends.values(), _LEAST) if len(ends) == 2 else math.inf


def fixed_codes(
    x: Node, precision: Precision, scale: Array, zero: int, largest: float, narrow: bool
) -> Coded:
    """What lies beyond the codes is clipped."""
    offset, ends = zero + 0.5 * (precision.low == 0), (max(precision.low, -largest), largest)
    fields = {"dtype": precision.input, "scale": scale, "zero": zero, "narrow": narrow}
    return Coded(apply("Quantize", x, 1 / scale, offset, *ends, offset, **fields), scale)


def bytes_by_token(x: Node, scale: Array) -> Coded:
    """Each pixel's largest value, in steps of `scale`, gets the last code."""
    balanced = x * (1 / scale)
    unit = (reduce_node(balanced, [0], "extent") + _LEAST) * (1 / (_MIDDLE - 1))
    return Coded(_in_units(balanced, unit, BYTES, _MIDDLE, False), scale, unit)


def short_unit(x: Node, longest: float, by_pixel: bool = False, narrow: bool = False) -> Node:
    """In this step nothing is clipped, and no pixel's codes are longer as a vector than `longest`.

    By the Cauchy-Schwarz inequality, a sum of their products then has a bound.
    """
    axes, factor = [] if by_pixel else [1, 2], 1 / before_rounding(longest, x.shape[0])
    if narrow:
        rows = compute(Across("extent", by_rows=True), (1, x.shape[1], 1), narrowed(x))
        return (reduce_node(rows, [1], "max") + _LEAST) * (factor * math.sqrt(x.shape[0]))
    squares = reduce_node(reduce_node(x, [0], "squares"), axes, "max")
    unit = apply("Sqrt", squares + _LEAST) * factor
    if longest > SHORTS.high:
        extent = reduce_node(reduce_node(x, [0], "extent"), axes, "max")
        unit = apply("Max", unit, extent * (1 / before_rounding(SHORTS.high, 1)))
    return unit


def longest_codes(taps: int, slack: float) -> float:
    """The length that leaves inputs and weights equally exact, if inputs have so much slack."""
    return math.sqrt(SHORTS.largest_sum * slack / taps)


def before_rounding(length: float, channels: int) -> float:
    return 0.999 * length - math.sqrt(channels) / 2


def shorts_by_length(x: Node, taps: int, by_pixel: bool, narrow: bool) -> Coded:
    longest = min(SHORTS.high, longest_codes(taps, SLACK))
    unit, floats = short_unit(x, longest, by_pixel, narrow), narrowed(x) if narrow else x
    return Coded(_in_units(floats, unit, SHORTS, 0, narrow), np.ones(1), unit, longest)


def narrowed(x: Node) -> Node:
    """A copy whose few channels are stored without padding."""
    return x.copies.setdefault("narrow", apply("Identity", x, narrow=True))


def _in_units(x: Node, unit: Node, precision: Precision, zero: int, narrow: bool) -> Node:
    codes = fixed_codes(apply("Over", x, unit), precision, np.ones(1), zero, precision.high, narrow)
    return codes.node


def add_from_codes(output: Node) -> list[Node]:
    """Shortcuts read the codes that a product reads, so that no floats are stored beside them.

    Gives those codes.
    """
    readers: dict[Node, list[Node]] = {}
    for node in in_order(output):
        for x in node.inputs:
            readers.setdefault(x, []).append(node)
    shared = []
    for x, some in readers.items():
        codes, *others = sorted(some, key=lambda node: node.kind != "Quantize")
        if codes.kind == "Quantize" and x.inputs and {node.kind for node in others} == {"Add"}:
            shared.append(codes)
            for node in others:
                floats = (codes - codes.zero if codes.zero else codes) * codes.scale
                node.inputs[node.inputs.index(x)] = floats
    return shared
