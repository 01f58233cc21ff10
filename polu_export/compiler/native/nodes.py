"""The network as the native compiler sees it: one input at a time, every value of three axes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polu_export.compiler.native.specs import Core, Power, Shape
from polu_export.util.arrays import Array

INPUT, OUTPUT, CONSTANT, PACKED, CORE = "input", "output", "constant", "packed", "core"


@dataclass(eq=False)
class Node:
    kind: str  # one of the above, or an element-wise operation
    shape: Shape
    inputs: list["Node"] = field(default_factory=list)
    core: Core | None = None
    power: Power | None = None
    array: Array | None = None  # a constant of `shape`, or bytes that a core reads in its own order
    dtype: str = "float32"
    # An integer stands for (code - zero) * scale, with one scale or one for each channel.
    scale: Array = field(default_factory=lambda: np.ones(1))
    zero: int = 0
    narrow: bool = False  # whether its few channels are stored without padding
    copies: dict[object, "Node"] = field(default_factory=dict)  # in other orders and types
    places: Sequence[Array] = ()  # what a core reads of its first inputs, as `views` numbers it
    work: int = 0  # multiplications

    def __add__(self, other: Any) -> "Node":
        return apply("Add", self, other)

    def __sub__(self, other: Any) -> "Node":
        return apply("Sub", self, other)

    def __mul__(self, other: Any) -> "Node":
        return apply("Mul", self, other)

    def __truediv__(self, other: Any) -> "Node":
        return apply("Div", self, other)


def fixed(values: Any) -> Node:
    """A constant from one number, one for each channel, or an array of three axes."""
    array = np.asarray(values, np.float32)
    array = array if array.ndim == 3 else array.reshape(-1, 1, 1)
    return Node(CONSTANT, (array.shape[0], array.shape[1], array.shape[2]), array=array)


def packed(array: Array) -> Node:
    return Node(PACKED, (1, 1, 1), array=np.ascontiguousarray(array), dtype=array.dtype.name)


def apply(kind: str, *operands: Any, **fields: Any) -> Node:
    """An element-wise operation on nodes and numbers."""
    nodes = [node if isinstance(node, Node) else fixed(node) for node in operands]
    channels, height, width = np.broadcast_shapes(*(node.shape for node in nodes))
    return Node(kind, (channels, height, width), nodes, **fields)


def compute(core: Core, shape: Shape, *inputs: Node, **fields: Any) -> Node:
    return Node(CORE, shape, list(inputs), core, **fields)


def in_order(output: Node) -> list[Node]:
    """Every node that `output` needs, each after its inputs."""
    ordered: dict[Node, None] = {}
    pending = [output]
    while pending:
        if waiting := [node for node in pending[-1].inputs if node not in ordered]:
            pending.append(waiting[0])
        else:
            ordered[pending.pop()] = None
    return list(ordered)
