"""An ONNX graph as nodes. Whatever has no native form is refused by name."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from onnxscript import optimizer

from polu_export.compiler.fast import POOL_FIRST
from polu_export.compiler.linear import Linear
from polu_export.compiler.native import nodes, pools
from polu_export.compiler.native.activations import ELEMENTWISE, elementwise
from polu_export.compiler.native.movement import MOVEMENTS, View, move, settings_of
from polu_export.compiler.native.nodes import Node, apply, compute, fixed
from polu_export.compiler.native.specs import Concat, Shape
from polu_export.errors import PoluError
from polu_export.graph.rules import Step, transformed
from polu_export.graph.tools import constant, set_input_shape, tidy
from polu_export.package.contract import Contract
from polu_export.util.arrays import Array

Convolve = Callable[[Linear, Node, Shape], Node]

_REDUCTIONS = {
    "ReduceMean": "mean", "ReduceSum": "add", "ReduceMax": "max",
    "GlobalAveragePool": "mean", "GlobalMaxPool": "max",
}  # fmt: skip
_OTHERS = {
    "AveragePool", "BatchNormalization", "Concat", "Conv", "Gemm", "LogSoftmax", "MatMul",
    "MaxPool", "Pad", "Softmax",
}  # fmt: skip
_KNOWN = ELEMENTWISE | MOVEMENTS | _REDUCTIONS.keys() | _OTHERS
_LARGEST_WEIGHT = 2**29  # values
_ADVICE = "export without --native"


def for_one_input(model: ir.Model, shape: Sequence[int]) -> ir.Model:
    """A copy in which every size is a number, so that no operator computes a shape."""

    def fix(copy: ir.Model) -> None:
        for _ in range(2):  # The sizes after a folded shape are found in the next round.
            set_input_shape(copy, ir.Shape([1, *shape]))
            optimizer.fold_constants(
                copy,
                onnx_shape_inference=True,
                should_fold=lambda _: True,
                input_size_limit=_LARGEST_WEIGHT,
                output_size_limit=_LARGEST_WEIGHT,
            )

    model = transformed(model, [Step(fix), tidy, POOL_FIRST])
    if unknown := sorted({node.op_type for node in model.graph} - _KNOWN):
        raise PoluError(f"native code has no form of {', '.join(unknown)}: {_ADVICE}")
    return model


def read_graph(model: ir.Model, contract: Contract, convolve: Convolve, rough: bool) -> Node:
    """The output node. With `rough`, PoLU is computed to four digits."""
    reader, graph = _Reader(convolve, rough), model.graph
    where = "an input"
    try:
        dims = _dims(graph.inputs[0])
        first = Node(nodes.INPUT, _shape(dims), dtype=contract.dtype)
        floats = apply("Div", first, 255) if contract.dtype == "uint8" else first
        reader.views[graph.inputs[0]] = View(floats, dims)
        for node in graph:
            where = f"{node.op_type} ({node.outputs[0].name})"
            reader.read(node)
        last = reader.operand(graph.outputs[0])
    except NotImplementedError as error:
        raise PoluError(f"native code has no form of {where} {error}: {_ADVICE}") from None
    # The library's callers make room for the contract's sizes, and it touches the graph's.
    ends = {graph.inputs[0]: contract.shape, graph.outputs[0]: contract.output_shape}
    for value, shape in ends.items():
        if _dims(value) != (1, *shape):
            raise PoluError(
                f"by ONNX's rules {value.name} is {list(_dims(value)[1:])}, but the source's is "
                f"{list(shape)}: {_ADVICE}"
            )
    return Node(nodes.OUTPUT, last.shape, [last])


def _dims(value: ir.Value | None) -> tuple[int, ...]:
    if value is None or value.shape is None or not value.shape.is_static():
        raise NotImplementedError("whose size is not known")
    return tuple(value.shape.numpy())


def _shape(dims: Sequence[int]) -> Shape:
    if len(dims) > 4 or math.prod(dims[:1]) != 1:
        raise NotImplementedError(f"on values of {list(dims)} for one input")
    channels, *rest = dims[1:] or (1,)
    height, width = (1, 1, *rest)[-2:]
    return channels, height, width


def _axis(axis: int, rank: int) -> int:
    """An ONNX axis as one of the three."""
    if axis % rank == 0:
        raise NotImplementedError("along the batch")
    return 0 if axis % rank == 1 else 3 - rank + axis % rank


class _Reader:
    def __init__(self, convolve: Convolve, rough: bool) -> None:
        self.convolve, self.rough = convolve, rough
        self.views: dict[ir.Value, View] = {}
        self._gathered: dict[tuple[ir.Value, Shape], Node] = {}
        self._joined: dict[tuple[int, tuple[Node, ...]], Node] = {}

    def operand(self, value: ir.Value | None, rank: int = 0) -> Node:
        """With axes added in front, up to `rank`."""
        assert value is not None
        array = constant(value)
        dims = _dims(value) if array is None else array.shape
        shape = _shape((1,) * (rank - len(dims)) + dims)
        if array is not None:
            return fixed(array.reshape(shape))
        if (value, shape) not in self._gathered:
            self._gathered[value, shape] = self.views[value].as_node(shape)
        return self._gathered[value, shape]

    def read(self, node: ir.Node) -> None:
        first, result = node.inputs[0], node.outputs[0]
        if node.op_type in MOVEMENTS:
            if first not in self.views:
                raise NotImplementedError("of a constant")
            moved = move(node, self.views[first], [_dims(value) for value in node.outputs])
            self.views.update(zip(node.outputs, moved, strict=True))
            return
        if any(value.uses() for value in node.outputs[1:]):
            raise NotImplementedError("with a second output")
        if result.dtype not in (ir.DataType.FLOAT, ir.DataType.BOOL):
            raise NotImplementedError(f"on {result.dtype}")
        made = self._compute(node, _dims(result))
        if made.name is None and made.kind != nodes.INPUT and made.shape == _shape(_dims(result)):
            made.name = result.name
        self.views[result] = View(made, _dims(result))

    def _compute(self, node: ir.Node, dims: tuple[int, ...]) -> Node:
        kind, given, rank = node.op_type, node.attributes, len(dims)
        if kind in ELEMENTWISE:
            operands = [self.operand(value, rank) if value else None for value in node.inputs]
            return elementwise(node, operands, self.rough)
        if kind == "Concat":
            parts = [self.operand(value) for value in node.inputs]
            return self._concat(parts, _axis(given["axis"].as_int(), rank))
        x = self.operand(node.inputs[0])
        if kind in ("Conv", "Gemm", "MatMul"):
            if (linear := Linear.of(node)) is None or linear.axis != 1:
                raise NotImplementedError("unless it multiplies channels by constant weights")
            return self.convolve(linear, x, _shape(dims))
        if kind in ("MaxPool", "AveragePool"):
            return pools.pool(node, x, _shape(dims))
        if kind in ("Softmax", "LogSoftmax"):
            return pools.softmax(x, _axis(given.get_int("axis", -1), rank), kind != "Softmax")
        settings = settings_of(node)
        if kind == "Pad":
            return self._pad(node, x, settings, rank)
        if kind == "BatchNormalization":
            gain, bias, mean, variance = (np.asarray(array, np.float64) for array in settings)
            gain = gain / np.sqrt(variance + given.get_float("epsilon", 1e-5))
            return apply("Add", apply("Mul", x, gain), bias - mean * gain)
        rank = len(_dims(node.inputs[0]))
        every = range(2 if kind.startswith("Global") else 0, rank)
        axes = settings[0] if settings and settings[0] is not None else every
        return pools.reduce_axes(x, [_axis(int(axis), rank) for axis in axes], _REDUCTIONS[kind])

    def _concat(self, parts: list[Node], axis: int) -> Node:
        """A dense block joins the same parts again and again, so an earlier result is used."""
        key = (axis, tuple(parts))
        if earlier := self._joined.get((axis, tuple(parts[:-1]))):
            parts = [earlier, parts[-1]]
        sizes = tuple(part.shape[axis] for part in parts)
        self._joined[key] = _join(parts, sizes, axis, parts[0].shape)
        return self._joined[key]

    def _pad(self, node: ir.Node, x: Node, settings: list[Array | None], rank: int) -> Node:
        pads, value, axes = (*settings, None, None)[:3]
        assert pads is not None
        if node.attributes.get_string("mode", "constant") != "constant" or pads.min() < 0:
            raise NotImplementedError("unless it adds a constant")
        fill = fixed(0 if value is None else value)
        for axis, ends in zip(
            range(rank) if axes is None else axes, pads.reshape(2, -1).T, strict=True
        ):
            if ends.any():
                along = _axis(int(axis), rank)
                sizes = (int(ends[0]), x.shape[along], int(ends[1]))
                x = _join([fill, x, fill], sizes, along, x.shape)
        return x


def _join(parts: list[Node], sizes: tuple[int, ...], axis: int, like: Shape) -> Node:
    channels, height, width = (sum(sizes) if i == axis else size for i, size in enumerate(like))
    return compute(Concat(axis, sizes), (channels, height, width), *parts)
