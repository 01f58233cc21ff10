"""Operators that only move values. They act on an array of places, and end as one gather."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from polu_export.compiler.native.nodes import Node, compute
from polu_export.compiler.native.specs import Gather, Shape
from polu_export.graph.tools import constant
from polu_export.util.arrays import Array

_RESHAPES = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
MOVEMENTS = _RESHAPES | {"Expand", "Gather", "Slice", "Split", "Transpose"}


@dataclass(frozen=True)
class View:
    """An ONNX value: for each of its elements, a place in `node`. None means all, in order."""

    node: Node
    dims: tuple[int, ...]
    places: Array | None = None

    def indices(self) -> Array:
        own = np.arange(np.prod(self.dims), dtype=np.int32) if self.places is None else self.places
        return own.reshape(self.dims)

    def as_node(self, shape: Shape) -> Node:
        if self.places is None and shape == self.node.shape:
            return self.node
        return compute(Gather(), shape, self.node, array=self.indices().reshape(shape))


def settings_of(node: ir.Node) -> list[Array | None]:
    """Its inputs after the first, which must be constants."""
    if any(value and constant(value) is None for value in node.inputs[1:]):
        raise NotImplementedError("with computed indices or settings")
    return [constant(value) for value in node.inputs[1:]]


def move(node: ir.Node, view: View, dims: list[tuple[int, ...]]) -> list[View]:
    """`dims` are those of the node's outputs."""
    if node.op_type in _RESHAPES:
        return [View(view.node, dims[0], view.places)]
    places, axis = view.indices(), node.attributes.get_int("axis", 0)
    given = settings_of(node)
    match node.op_type:
        case "Transpose":
            parts = [places.transpose(node.attributes.get_ints("perm"))]
        case "Expand":
            parts = [np.broadcast_to(places, dims[0])]
        case "Gather":
            parts = [places.take(np.asarray(given[0]), axis)]
        case "Split":
            parts = np.split(places, np.cumsum([sizes[axis] for sizes in dims])[:-1], axis)
        case _:
            starts, ends, axes, steps = (*given, None, None)[:4]
            assert starts is not None and ends is not None
            cuts = [slice(None)] * places.ndim
            for i in range(len(starts)):
                step = 1 if steps is None else steps[i]
                cuts[i if axes is None else axes[i]] = slice(starts[i], ends[i], step)
            parts = [places[tuple(cuts)]]
    return [View(view.node, part.shape, part) for part in parts]
