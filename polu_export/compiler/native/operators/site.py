"""What the lowering of one operator is given."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from polu_export.compiler.linear import Linear
from polu_export.compiler.native.nodes import Node
from polu_export.compiler.native.views import View
from polu_export.graph.tools import constant
from polu_export.util.arrays import Array


@dataclass
class Reading:
    """Of a whole graph."""

    multiply: Callable[[Linear, Node], Node]
    rough: bool  # whether four digits of an activation are enough
    views: dict[ir.Value, View] = field(default_factory=dict)

    def __getitem__(self, value: ir.Value | None) -> View:
        array = constant(value)
        assert value is not None
        return self.views[value] if array is None else View.constant(array)


@dataclass(frozen=True)
class Site:
    """A lowering raises `NotImplementedError` with words that follow the operator's name."""

    node: ir.Node
    reading: Reading

    @property
    def x(self) -> View:
        return self.reading[self.node.inputs[0]]

    @property
    def dims(self) -> tuple[int, ...]:
        return dims_of(self.node.outputs[0])

    def settings(self, count: int) -> list[Array | None]:
        """Its inputs after the first, which must be constants or be left out."""
        values = [*self.node.inputs[1:], *[None] * count][:count]
        if any(value and constant(value) is None for value in values):
            raise NotImplementedError("with computed indices or settings")
        return [constant(value) for value in values]


def dims_of(value: ir.Value) -> tuple[int, ...]:
    if value.shape is None or not value.shape.is_static():
        raise NotImplementedError("whose size is not known")
    return tuple(value.shape.numpy())
