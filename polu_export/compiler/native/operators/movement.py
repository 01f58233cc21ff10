"""Operators that only move values."""

from collections.abc import Sequence

import numpy as np

from polu_export.compiler.native.cores.copies import Concat
from polu_export.compiler.native.nodes import CONSTANT, compute
from polu_export.compiler.native.operators.site import Site, dims_of
from polu_export.compiler.native.views import View, gathered, grid


def reshape(site: Site) -> View:
    return View(site.x.node, site.x.places.reshape(site.dims))


def transpose(site: Site) -> View:
    return View(site.x.node, site.x.places.transpose(site.node.attributes.get_ints("perm")))


def expand(site: Site) -> View:
    return View(site.x.node, np.broadcast_to(site.x.places, site.dims))


def gather(site: Site) -> View:
    indices, axis = np.asarray(site.settings(1)[0]), site.node.attributes.get_int("axis", 0)
    return View(site.x.node, site.x.places.take(indices, axis))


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
