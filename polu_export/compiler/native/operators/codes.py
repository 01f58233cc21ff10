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


@dataclass(frozen=True)
class Coded:
    """A code stands for `(code - node.zero) * scale * unit`."""

    node: Node
    scale: Array  # one, or one for each channel
    unit: Node | None = None  # for each pixel, or for all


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


def short_unit(x: Node, by_pixel: bool, narrow: bool) -> Node:
    """In this step, no pixel's channels are longer as a vector than 16 bits can count.

    So nothing is clipped, and by the Cauchy-Schwarz inequality a sum of products has a bound.
    """
    if narrow:
        rows = compute(Across("extent", by_rows=True), (1, x.shape[1], 1), narrowed(x))
        length = (reduce_node(rows, [1], "max") + _LEAST) * math.sqrt(x.shape[0])
    else:
        squares = reduce_node(reduce_node(x, [0], "squares"), [] if by_pixel else [1, 2], "max")
        length = apply("Sqrt", squares + _LEAST)
    return length * (1 / longest_codes(x.shape[0]))


def longest_codes(channels: int) -> float:
    """Before rounding, which can lengthen them."""
    return 0.999 * SHORTS.high - math.sqrt(channels) / 2


def shorts_by_length(x: Node, unit: Node, narrow: bool) -> Coded:
    return Coded(_in_units(narrowed(x) if narrow else x, unit, SHORTS, 0, narrow), np.ones(1), unit)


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
