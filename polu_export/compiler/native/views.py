"""An ONNX value as a view of a node.

A node's elements are numbered with channels last. A view is an array of those places with the
value's own axes, so a transpose, a slice or a reshape only changes its strides. A core's input is
copied only if its view is not in the order that the core needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from polu_export.compiler.native.cores.copies import Gather
from polu_export.compiler.native.nodes import CONSTANT, Node, compute, fixed
from polu_export.compiler.native.specs import LANES, Shape
from polu_export.util.arrays import Array


@lru_cache(16)
def grid(shape: Shape) -> Array:
    """A node's places, as [height, width, channels]."""
    return np.arange(np.prod(shape), dtype=np.int32).reshape(*shape[1:], shape[0])


def gathered(node: Node, places: Array, broadcasts: bool = False) -> Node:
    """A node that holds these `places`, as `grid` orders them, or one that `broadcasts` to it."""
    if node.kind == CONSTANT and node.array is not None:
        places = node.array.transpose(1, 2, 0).ravel()[places]
    for axis in range(3 * broadcasts):
        first = places.take([0], axis)
        places = first if (places == first).all() else places
    if node.kind == CONSTANT:
        return fixed(places.transpose(2, 0, 1))
    if np.array_equal(places, grid(node.shape)):
        return node
    if (key := (places.shape, hash(places.tobytes()))) not in node.copies:
        shape = (places.shape[2], places.shape[0], places.shape[1])
        runs = all(in_runs(node, places[..., i : i + LANES]) for i in range(0, shape[0], LANES))
        node.copies[key] = compute(Gather(runs), shape, node, places=[places.transpose(2, 0, 1)])
    return node.copies[key]


def in_runs(node: Node, places: Array) -> bool:
    """Whether each row of places is a run of one pixel's channels."""
    within = places[..., 0] % node.shape[0] + places.shape[-1] <= node.shape[0]
    return bool(within.all() and (np.diff(places) == 1).all())


def strides_of(places: Array) -> list[tuple[int, int]]:
    """The sizes and strides of the fewest axes that give these places in order, or else none."""
    axes, rest = [], places.ravel()
    while len(rest) > 1:
        size = int(np.append(np.diff(rest) != rest[1] - rest[0], True).argmax()) + 1
        if len(rest) % size or np.ptp(rest.reshape(-1, size) - rest[::size, None], axis=0).any():
            return []
        axes.append((size, int(rest[1] - rest[0])))
        rest = rest[::size]
    return axes[::-1] or [(1, 0)]


@dataclass(frozen=True)
class View:
    node: Node
    places: Array

    @classmethod
    def of(cls, node: Node, dims: Sequence[int], axis: int = 1) -> "View":
        """All of a node, with its channels along `axis`."""
        others = np.delete(dims, axis)
        return cls(node, np.moveaxis(grid(node.shape).reshape(*others, -1), -1, axis))

    @classmethod
    def constant(cls, array: Array) -> "View":
        return cls(fixed(array.ravel()), np.arange(array.size).reshape(array.shape))

    @property
    def channels(self) -> int:
        """The axis along which its places lie closest."""
        first, dims = self.places[(0,) * self.places.ndim], self.places.shape
        steps = [
            abs(self.places.take(1, i).flat[0] - first) if n > 1 else 0 for i, n in enumerate(dims)
        ]
        return min(range(len(dims)), key=lambda i: steps[i] or np.inf)

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of its node once."""
        size = np.prod(self.node.shape)
        return bool(self.places.size == size and np.bincount(self.places.ravel()).max() == 1)

    def image(self) -> Node:
        """For a window to slide over. With one axis, it slides along the width."""
        if len(self.places) != 1 or self.places.ndim > 4:
            raise NotImplementedError(f"on values of {list(self.places.shape)} for one input")
        return gathered(self.node, _as_grid(self.places[0], 0))

    def along(self, axis: int) -> "View":
        """The same value, as all of a node whose channels are this axis."""
        rows, count = np.moveaxis(self.places, axis, -1), self.node.shape[0]
        fits = self.is_whole and rows.shape[-1] == count
        if fits and np.array_equal(rows, rows[..., :1] // count * count + np.arange(count)):
            return self
        node = gathered(self.node, _as_grid(self.places, axis))
        return View.of(node, self.places.shape, axis)

    def by_pixel(self, axis: int, make: Callable[[Node], Node]) -> "View":
        """`make` turns each pixel's channels, which are this axis, into others."""
        x = self.along(axis)
        made, pixels = make(x.node), x.places.take([0], axis) // x.node.shape[0]
        channels = np.arange(made.shape[0], dtype=np.int32)
        rows = np.moveaxis(pixels, axis, -1) * made.shape[0] + channels
        return View(made, np.moveaxis(rows, -1, axis))


def _as_grid(places: Array, axis: int) -> Array:
    rows = np.moveaxis(places, axis, -1)
    return rows.reshape(-1, rows.shape[-2] if rows.ndim > 1 else 1, rows.shape[-1])


def combined(make: Callable[..., Node], *views: View) -> View:
    """`make` works element by element, in the order of the first view that needs no copy."""
    dims = np.broadcast_shapes((1,), *(view.places.shape for view in views))
    wide = [View(view.node, np.broadcast_to(view.places, dims)) for view in views]
    computed = [view for view in wide if view.node.kind != CONSTANT] or wide
    lead = next((v for v in computed if v.is_whole), None) or computed[0].along(
        computed[0].channels
    )

    def like_lead(view: View) -> Node:
        if view.places.size == 1:
            return gathered(view.node, view.places.reshape(1, 1, 1))
        if view.node.shape == lead.node.shape and np.array_equal(view.places, lead.places):
            return view.node
        places = np.empty(lead.places.size, np.int32)
        places[lead.places] = view.places
        return gathered(view.node, places.reshape(grid(lead.node.shape).shape), True)

    return View(make(*map(like_lead, views)), lead.places)
