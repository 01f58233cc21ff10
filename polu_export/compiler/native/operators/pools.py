"""Pools, reductions and softmax."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from polu_export.compiler.native.cores.windows import Across, Depthwise
from polu_export.compiler.native.nodes import Node, apply, compute
from polu_export.compiler.native.operators.site import Site, dims_of
from polu_export.compiler.native.specs import Shape, Sliding
from polu_export.compiler.native.views import View, combined, gathered, grid
from polu_export.graph.windows import window_of

_LONGEST_SUM = 256  # A longer one is taken row by row, which rounds less.


def sliding_of(node: ir.Node) -> Sliding:
    """A window along one axis slides along the width."""
    window = window_of(node)
    fields = (window.taps, window.strides, window.dilations, window.before, window.after)
    pairs = [(rest, *field)[-2:] for field, rest in zip(fields, (1, 1, 1, 0, 0), strict=True)]
    return Sliding(*((down, across) for down, across in pairs))


def shape_of(node: ir.Node) -> Shape:
    """Of a window's output."""
    _, channels, *rest = dims_of(node.outputs[0])
    return channels, (1, *rest)[-2], rest[-1]


def max_pool(site: Site) -> View:
    x, core = site.x.image(), Depthwise(sliding_of(site.node), "max")
    return View.of(compute(core, shape_of(site.node), x), site.dims)


def average_pool(site: Site) -> View:
    x, node = site.x.image(), site.node
    window, shape = sliding_of(node), shape_of(node)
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
    total = compute(Depthwise(window, "add"), shape, x)
    return View.of(total * (1 / np.outer(*counts)[None]), site.dims)


def reduction(combine: str, site: Site) -> View:
    (given,), rank = site.settings(1), site.x.places.ndim
    every = range(2 if site.node.op_type.startswith("Global") else 0, rank)
    axes = site.node.attributes.get_ints("axes", every) if given is None else given.tolist()
    result = reduced(site.x, axes, combine)
    return View(result.node, result.places.reshape(site.dims))


def softmax(site: Site) -> View:
    axes = [site.node.attributes.get_int("axis", -1)]
    shifted = combined(Node.__sub__, site.x, reduced(site.x, axes, "max"))
    powers = View(apply("Exp", shifted.node), shifted.places)
    if site.node.op_type == "Softmax":
        return combined(Node.__truediv__, powers, reduced(powers, axes, "add"))
    return combined(lambda x, total: x - apply("Log", total), shifted, reduced(powers, axes, "add"))


def reduced(x: View, axes: Sequence[int], combine: str) -> View:
    """The axes stay, with a size of 1. `combine` is add, max or mean."""
    node, kept = x.node, x.places.min(tuple(axes), keepdims=True).shape
    rows = np.moveaxis(x.places, axes, range(-len(axes), 0)).reshape(np.prod(kept), -1)
    if combine == "mean":
        total = reduced(x, axes, "add")
        return View(total.node * (1 / rows.shape[1]), total.places)
    # Where each row holds whole axes of the node, those are reduced first, and with no copy.
    sizes = grid(node.shape).shape
    at = np.unravel_index(rows, sizes)
    own = [(i + 1) % 3 for i in range(3) if np.ptp(at[i][0]) + 1 == sizes[i]]
    small, count = _reduce(node, own, combine), int(np.prod([node.shape[i] for i in own]))
    rest = np.sort(np.ravel_multi_index(at, grid(small.shape).shape, "clip"))
    if x.is_whole and np.array_equal(rest[:, ::count], rest[:, count - 1 :: count]):
        node, rows = small, rest[:, ::count]
    if rows.shape[1] == 1:
        return View(node, rows.reshape(kept))
    node = _reduce(gathered(node, rows.T[None]), [2], combine)
    return View(node, grid(node.shape).reshape(kept))


def _reduce(x: Node, axes: Collection[int], combine: str) -> Node:
    channels, height, width = x.shape
    down, across = (x.shape[axis] if axis in axes else 1 for axis in (1, 2))
    if min(down, across) > 1 and down * across > _LONGEST_SUM:
        return _reduce(_reduce(x, [2], combine), axes, combine)
    shape = (channels, height // down, width // across)
    if down * across > 1:
        x = compute(Depthwise(Sliding((down, across)), combine), shape, x)
    return compute(Across(combine), (1, *shape[1:]), x) if 0 in axes and channels > 1 else x
