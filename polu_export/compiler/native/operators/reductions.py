"""Sums and maxima along axes, and the softmax and norms that are made of them."""

from collections.abc import Collection, Sequence

import numpy as np

from polu_export.compiler.native.cores.across import Across
from polu_export.compiler.native.cores.windows import Depthwise
from polu_export.compiler.native.nodes import Node, apply, compute
from polu_export.compiler.native.operators.site import Site
from polu_export.compiler.native.specs import Sliding
from polu_export.compiler.native.views import View, combined, gathered, grid
from polu_export.util.arrays import per_channel

_LONGEST_SUM = 256  # A longer one is taken row by row, which rounds less.
_THEN = {"squares": "add", "extent": "max"}  # how partial results are combined


def reduction(combine: str, site: Site) -> View:
    (given,), rank = site.settings(1), site.x.places.ndim
    every = range(2 if site.node.op_type.startswith("Global") else 0, rank)
    axes = site.node.attributes.get_ints("axes", every) if given is None else given.tolist()
    result = reduced(site.x, axes, combine)
    return View(result.node, result.places.reshape(site.dims))


def length(site: Site) -> View:
    squares = reduction("squares", site)
    return View(apply("Sqrt", squares.node), squares.places)


def softmax(site: Site) -> View:
    axes = [site.node.attributes.get_int("axis", -1)]
    shifted = combined(Node.__sub__, site.x, reduced(site.x, axes, "max"))
    powers = View(apply("Exp", shifted.node), shifted.places)
    if site.node.op_type == "Softmax":
        return combined(Node.__truediv__, powers, reduced(powers, axes, "add"))
    return combined(lambda x, total: x - apply("Log", total), shifted, reduced(powers, axes, "add"))


def norm(site: Site) -> View:
    """Of the last axes or, for an instance norm, of each channel."""
    x, given, rank = site.x, site.node.attributes, len(site.dims)
    by_channel = site.node.op_type == "InstanceNormalization"
    axes = range(2 if by_channel else given.get_int("axis", -1) % rank, rank)
    centred = combined(Node.__sub__, x, reduced(x, axes, "mean"))
    squares = reduced(centred, axes, "squares")
    variance = squares.node * (squares.places.size / x.places.size)
    inverse = apply("Div", 1, apply("Sqrt", variance + given.get_float("epsilon", 1e-5)))
    x = combined(Node.__mul__, centred, View(inverse, squares.places))
    for make, array in zip((Node.__mul__, Node.__add__), site.settings(2), strict=True):
        if array is not None:
            x = combined(make, x, View.constant(per_channel(array, rank) if by_channel else array))
    return x


def reduced(x: View, axes: Sequence[int], combine: str) -> View:
    """The axes stay, with a size of 1. `combine` is add, squares, max or mean."""
    node, kept = x.node, x.places.min(tuple(axes), keepdims=True).shape
    rows = np.moveaxis(x.places, axes, range(-len(axes), 0)).reshape(np.prod(kept), -1)
    if combine == "mean":
        total = reduced(x, axes, "add")
        return View(total.node * (1 / rows.shape[1]), total.places)
    if combine == "add" and node.kind == "Mul" and node.inputs[0] is node.inputs[1]:
        node, combine = node.inputs[0], "squares"
    # Where each row holds whole axes of the node, those are reduced first, and with no copy.
    sizes = grid(node.shape).shape
    at = np.unravel_index(rows, sizes)
    own = [(i + 1) % 3 for i in range(3) if np.ptp(at[i][0]) + 1 == sizes[i]]
    small, count = reduce_node(node, own, combine), int(np.prod([node.shape[i] for i in own]))
    rest = np.sort(np.ravel_multi_index(at, grid(small.shape).shape, "clip"))
    if x.is_whole and np.array_equal(rest[:, ::count], rest[:, count - 1 :: count]):
        node, rows, combine = small, rest[:, ::count], _THEN.get(combine, combine)
    if rows.shape[1] == 1:
        return View(reduce_node(node, [], combine), rows.reshape(kept))
    node = reduce_node(gathered(node, rows.T[None]), [2], combine)
    return View(node, grid(node.shape).reshape(kept))


def reduce_node(x: Node, axes: Collection[int], combine: str) -> Node:
    """Along a node's own axes. Only its channels can be combined by `extent`."""
    (channels, height, width), then = x.shape, _THEN.get(combine, combine)
    down, across = (x.shape[axis] if axis in axes else 1 for axis in (1, 2))
    if min(down, across) > 1 and down * across > _LONGEST_SUM:
        return reduce_node(reduce_node(x, [2], combine), axes, then)
    shape, (first, inputs) = (channels, height // down, width // across), _first(x, axes, combine)
    if down * across > 1:
        x = compute(Depthwise(Sliding((down, across)), combine, first=first), shape, *inputs)
        return reduce_node(x, set(axes) & {0}, then)
    if 0 in axes and channels > 1:
        return compute(Across(combine, first=first), (1, *shape[1:]), *inputs)
    return {"squares": x * x, "extent": apply("Abs", x)}.get(combine, x)


def _first(x: Node, axes: Collection[int], combine: str) -> tuple[str | None, list[Node]]:
    """A centre or a gain is applied as the values are read, so that they need not be stored."""
    if combine in _THEN and x.kind in ("Sub", "Mul"):
        whole, operand = x.inputs
        steady = all(operand.shape[axis] == 1 for axis in axes if axis)
        if steady and whole.shape == x.shape != operand.shape:
            return x.kind, x.inputs
    return None, [x]
