"""Pools, means and softmax."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from polu_export.compiler.native.nodes import Node, apply, compute
from polu_export.compiler.native.specs import Across, Depthwise, Shape, Sliding
from polu_export.graph.windows import window_of

_LONGEST_SUM = 256  # A longer one is taken row by row, which rounds less.


def sliding_of(node: ir.Node) -> Sliding:
    """A window along one axis slides along the width."""
    window = window_of(node)
    fields = (window.taps, window.strides, window.dilations, window.before, window.after)
    pairs = [(rest, *field)[-2:] for field, rest in zip(fields, (1, 1, 1, 0, 0), strict=True)]
    return Sliding(*((down, across) for down, across in pairs))


def pool(node: ir.Node, x: Node, shape: Shape) -> Node:
    window = sliding_of(node)
    if node.op_type == "MaxPool":
        return compute(Depthwise(window, "max"), shape, x)
    pads = node.attributes.get_ints("pads")
    stated = (0, *pads[len(pads) // 2 :])[-2:] if pads else window.after
    if not pads and not node.attributes.get_string("auto_pad", "").startswith("SAME"):
        stated = (0, 0)
    counts = []
    for axis in range(2):
        starts = np.arange(shape[axis + 1]) * window.strides[axis] - window.before[axis]
        at = starts[:, None] + np.arange(window.taps[axis]) * window.dilations[axis]
        low, high = 0, x.shape[axis + 1]
        if node.attributes.get_int("count_include_pad"):
            low, high = -window.before[axis], high + stated[axis]
        counts.append(((at >= low) & (at < high)).sum(axis=1))
    return apply("Mul", compute(Depthwise(window, "add"), shape, x), 1 / np.outer(*counts)[None])


def reduce_axes(x: Node, axes: Collection[int], combine: str) -> Node:
    """`axes` are of the three, and stay with a size of 1. `combine` is add, max or mean."""
    if combine == "mean":
        count = np.prod([x.shape[axis] for axis in axes])
        return apply("Mul", reduce_axes(x, axes, "add"), 1 / count)
    channels, height, width = x.shape
    down, across = (x.shape[axis] if axis in axes else 1 for axis in (1, 2))
    if min(down, across) > 1 and down * across > _LONGEST_SUM:
        return reduce_axes(reduce_axes(x, [2], combine), axes, combine)
    shape = (channels, height // down, width // across)
    if down * across > 1:
        x = compute(Depthwise(Sliding((down, across)), combine), shape, x)
    return compute(Across(combine), (1, *shape[1:]), x) if 0 in axes and channels > 1 else x


def softmax(x: Node, axis: int, logarithm: bool) -> Node:
    shifted = apply("Sub", x, reduce_axes(x, [axis], "max"))
    powers = apply("Exp", shifted)
    total = reduce_axes(powers, [axis], "add")
    return apply("Sub", shifted, apply("Log", total)) if logarithm else apply("Div", powers, total)
