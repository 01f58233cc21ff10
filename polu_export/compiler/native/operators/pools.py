"""Pools."""

import numpy as np
import onnx_ir as ir

from polu_export.compiler.native.cores.windows import Depthwise
from polu_export.compiler.native.nodes import compute
from polu_export.compiler.native.operators.site import Site, dims_of
from polu_export.compiler.native.specs import Shape, Sliding
from polu_export.compiler.native.views import View
from polu_export.graph.windows import window_of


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
