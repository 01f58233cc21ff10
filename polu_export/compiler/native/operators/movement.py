"""Operators that only move values."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from polu_export.compiler.native.cores.copies import Concat
from polu_export.compiler.native.nodes import CONSTANT, Node, compute
from polu_export.compiler.native.operators.site import Site, dims_of
from polu_export.compiler.native.views import View, combined, gathered, grid
from polu_export.graph.tools import serialize
from polu_export.runtime.backends.onnx import Session
from polu_export.util.arrays import Array


def reshape(site: Site) -> View:
    return View(site.x.node, site.x.places.reshape(site.dims))


def transpose(site: Site) -> View:
    return View(site.x.node, site.x.places.transpose(site.node.attributes.get_ints("perm")))


def expand(site: Site) -> View:
    return View(site.x.node, np.broadcast_to(site.x.places, site.dims))


def gather(site: Site) -> View:
    indices, axis = np.asarray(site.settings(1)[0]), site.node.attributes.get_int("axis", 0)
    return View(site.x.node, site.x.places.take(indices, axis))


def gather_nd(site: Site) -> View:
    if site.node.attributes.get_int("batch_dims"):
        raise NotImplementedError("with batch axes")
    indices = np.moveaxis(np.asarray(site.settings(1)[0]), -1, 0)
    return View(site.x.node, site.x.places[tuple(indices)])


def depth_to_space(site: Site) -> View:
    (batch, _, height, width), given = site.x.places.shape, site.node.attributes
    side = given["blocksize"].as_int()
    if given.get_string("mode", "DCR") == "DCR":
        blocks = site.x.places.reshape(batch, side, side, -1, height, width).transpose(
            0, 3, 4, 1, 5, 2
        )
    else:
        blocks = site.x.places.reshape(batch, -1, side, side, height, width).transpose(
            0, 1, 4, 2, 5, 3
        )
    return View(site.x.node, blocks.reshape(site.dims))


def space_to_depth(site: Site) -> View:
    (batch, _, height, width), side = site.dims, site.node.attributes["blocksize"].as_int()
    blocks = site.x.places.reshape(batch, -1, height, side, width, side)
    return View(site.x.node, blocks.transpose(0, 3, 5, 1, 2, 4).reshape(site.dims))


def cut(site: Site) -> View:
    starts, ends, axes, steps = site.settings(4)
    assert starts is not None and ends is not None
    cuts = [slice(None)] * site.x.places.ndim
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        cuts[i if axes is None else axes[i]] = slice(start, end, 1 if steps is None else steps[i])
    return View(site.x.node, site.x.places[tuple(cuts)])


def split(site: Site) -> list[View]:
    axis = site.node.attributes.get_int("axis", 0)
    ends = np.cumsum([dims_of(value)[axis] for value in site.node.outputs])
    return [View(site.x.node, part) for part in np.split(site.x.places, ends[:-1], axis)]


def concat(site: Site) -> View:
    parts = [site.reading[value] for value in site.node.inputs]
    return _join(parts, site.node.attributes["axis"].as_int() % len(site.dims))


def pad(site: Site) -> View:
    x, (pads, value, axes) = site.x, site.settings(3)
    assert pads is not None
    if site.node.attributes.get_string("mode", "constant") != "constant" or pads.min() < 0:
        raise NotImplementedError("unless it adds a constant")
    fill, rank = View.constant(np.ravel(0 if value is None else value)).node, len(site.dims)
    for axis, ends in zip(
        range(rank) if axes is None else axes % rank, pads.reshape(2, -1).T, strict=True
    ):
        before, after = (View(fill, 0 * x.places.take([0] * end, axis)) for end in ends)
        x = _join([before, x, after], int(axis))
    return x


def resize(site: Site) -> View:
    """Along each axis, a weighted sum of a few shifted views."""
    x, (_, scales, _), given = site.x, site.settings(3), site.node.attributes
    if (
        given.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        or "axes" in given
        or given.get_string("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        raise NotImplementedError("with a region, axes or a kept aspect ratio")
    for axis, (size, wanted) in enumerate(zip(x.places.shape, site.dims, strict=True)):
        scale = scales[axis] if scales is not None and scales.size else None
        if size == wanted and scale in (None, 1):
            continue
        matrix, after = _resized_identity(site.node, size, wanted, scale), len(site.dims) - axis - 1
        taps = np.argsort(matrix == 0, axis=1, kind="stable")[:, : (matrix != 0).sum(1).max()]
        parts = [View(x.node, x.places.take(tap, axis)) for tap in taps.T]
        if len(parts) > 1:
            weights = np.take_along_axis(matrix, taps, 1).T.reshape(len(parts), -1, *[1] * after)
            parts = [
                combined(Node.__mul__, p, View.constant(w))
                for p, w in zip(parts, weights, strict=True)
            ]
        x = reduce(partial(combined, Node.__add__), parts)
    return x


def _resized_identity(node: ir.Node, size: int, wanted: int, scale: float | None) -> Array:
    """Each output's weights, by onnxruntime itself, which settles how every mode rounds."""
    fed: dict[str, Array] = {"x": np.eye(size, dtype=np.float32).reshape(1, size, size, 1)}
    fed["to"] = np.array([1, size, wanted, 1]) if scale is None else np.array([1, 1, scale, 1], "f")
    inputs = [ir.val(name, ir.DataType.from_numpy(array.dtype)) for name, array in fed.items()]
    own = ir.node(
        "Resize", [inputs[0], *[None] * (1 + (scale is None)), inputs[1]], node.attributes
    )
    own.outputs[0].name, own.outputs[0].dtype = "y", ir.DataType.FLOAT
    assert node.graph
    graph = ir.Graph(
        inputs,
        own.outputs,
        nodes=[own],
        opset_imports={"": node.graph.opset_imports[""]},
        name="resize",
    )
    session = Session(serialize(ir.Model(graph, ir_version=8)), once=True)
    return session.run(fed, ["y"])["y"].reshape(size, wanted).T


def _join(parts: Sequence[View], axis: int) -> View:
    parts = [part for part in parts if part.places.size]
    joined = np.concatenate([part.places for part in parts], axis)
    if all(part.node is parts[0].node for part in parts):
        return View(parts[0].node, joined)
    channels = next((p for p in parts if p.node.kind != CONSTANT), parts[0]).channels
    rest = [i for i in range(joined.ndim) if i != channels and (joined.shape[i] > 1 or i == axis)]
    rest.sort(key=lambda i: len(rest) > 2 and i == axis)
    order = [*(i for i in range(joined.ndim) if i not in (*rest, channels)), *rest, channels]
    nodes, sizes = [], [part.places.shape[axis] for part in parts]
    for part in parts:
        width = part.places.shape[rest[-1]] if rest else 1
        places = part.places.transpose(order).reshape(-1, width, part.places.shape[channels])
        nodes.append(gathered(part.node, places, part.node.kind == CONSTANT))
    # A dense block joins the same parts again and again, so an earlier result is used.
    along = 0 if axis == channels else 2 if axis == rest[-1] else 1
    key, known = (along, *nodes), nodes[0].copies
    if earlier := known.get(key[:-1]):
        nodes, sizes = [earlier, nodes[-1]], [sum(sizes[:-1]), sizes[-1]]
    count, width = joined.shape[channels], joined.shape[rest[-1]] if rest else 1
    shape = (count, joined.size // count // width, width)
    known[key] = compute(Concat(along, tuple(sizes)), shape, *nodes)
    turned = grid(shape).reshape(joined.transpose(order).shape)
    return View(known[key], turned.transpose(np.argsort(order)))
