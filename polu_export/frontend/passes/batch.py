"""Undoing a batch size that an exporter froze. The gate then runs other sizes to prove it.

Each value of shape [d, ...] comes to hold all inputs' values one after the other, as [n d, ...].
An operator that leaves axis 0 alone needs no change. For a graph that was frozen at one input, any
other is given the inputs on an axis of their own, as [n, d, ...].
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import TapeBuilder

from polu_export.graph.tools import constant, literal, reshape

_RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_BROADCASTS = {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "MatMul", "Sum"}
# The default of each operator's `axis`.
_AXIS = {"Concat": 0, "Split": 0, "Gather": 0, "Softmax": -1, "LogSoftmax": -1}


def free_batch(model: ir.Model) -> None:
    graph = model.graph
    shape = graph.inputs[0].shape
    assert shape is not None
    size = shape[0]
    if not isinstance(size, int):
        for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
            if value.shape and constant(value) is None and value.shape[0] == size:
                value.shape = ir.Shape(["batch", *value.shape[1:]])
        return
    varying = {graph.inputs[0]: size}  # each value that depends on the input, and its axis 0
    for node in list(graph):
        if any(value in varying for value in node.inputs):
            # Its scale and zero point are one for the whole batch.
            own = node.outputs[:1] if node.op_type == "DynamicQuantizeLinear" else node.outputs
            varying |= {value: (_dims(value) or [1])[0] for value in own}
            if all(
                _dims(value) is not None for value in [*filter(None, node.inputs), *node.outputs]
            ):
                _free(node, varying, size)
    for value, rows in varying.items():
        if value.shape is not None:
            value.shape = ir.Shape(["batch" if rows == size else None, *value.shape[1:]])
    common.ShapeInferencePass(strict_mode=False)(model)


def _dims(value: ir.Value | None) -> list[int] | None:
    known = value is not None and value.shape is not None and value.shape.is_static()
    return list(value.shape.numpy()) if known and value and value.shape is not None else None


def _free(node: ir.Node, varying: dict[ir.Value, int], size: int) -> None:
    op: Any = TapeBuilder()
    x, result = node.inputs[0], _dims(node.outputs[0]) or []
    if node.op_type in _RESHAPES:
        node.op_type = "Reshape"
        node.attributes.clear()
        node.resize_inputs(2)
        node.replace_input_with(1, literal(op, [-1, *result[1:]], np.int64))
    elif (
        node.op_type == "Resize"
        and node.inputs[3:]
        and node.inputs[3]
        and not node.attributes.get("axes")
    ):
        sizes = op.Concat(_rows(op, x), literal(op, result[1:], np.int64), axis=0)
        node.replace_input_with(3, sizes)
    elif node.op_type == "Concat" and _axes(node, len(result)) != [0]:
        rows = _rows(op, next(value for value in node.inputs if value in varying))
        for i, value in enumerate(node.inputs):
            if value not in varying:  # Such as a transformer's class token.
                first = op.Slice(value, *(literal(op, [at], np.int64) for at in (0, 1)))
                ones = literal(op, [1] * (len(result) - 1), np.int64)
                node.replace_input_with(i, op.Expand(first, op.Concat(rows, ones, axis=0)))
    elif size == 1 and _touches_first_axis(node, varying):
        _lift(op, node, varying)
    if op.nodes:
        node.prepend(op.nodes)


def _rows(op: Any, x: ir.Value | None) -> Any:
    return op.Gather(op.Shape(x), literal(op, [0], np.int64))


def _axes(node: ir.Node, rank: int) -> list[int]:
    """The axes that the node works along."""
    if node.op_type in _AXIS:
        return [node.attributes.get_int("axis", _AXIS[node.op_type]) % rank]
    place = 3 if node.op_type == "Slice" else 1 if node.op_type.startswith("Reduce") else None
    if place is None:
        return []
    given = (
        constant(node.inputs[place]) if node.inputs[place:] else node.attributes.get_ints("axes")
    )
    starts = constant(node.inputs[1]) if place == 3 else None
    every = range(rank if starts is None else len(starts))
    return [int(axis) % rank for axis in (every if given is None else given)]


def _touches_first_axis(node: ir.Node, varying: dict[ir.Value, int]) -> bool:
    first, result = _dims(node.inputs[0]) or [], _dims(node.outputs[0]) or []
    if node.op_type == "Transpose":
        return node.attributes.get_ints("perm", [1])[0] != 0
    if node.op_type not in _BROADCASTS:
        return 0 in _axes(node, max(1, len(first)))
    if node.op_type == "MatMul" and len(result) <= 2:
        return len(first) < 2 or node.inputs[1] in varying
    for value in node.inputs:
        dims = _dims(value) or []
        spans = len(dims) == len(result) and dims[:1] == result[:1]
        if not spans if value in varying else spans and result[:1] != [1]:
            return True
    return False


def _lift(op: Any, node: ir.Node, varying: dict[ir.Value, int]) -> None:
    rank = len(_dims(node.inputs[0]) or [])
    axes = [axis + 1 for axis in _axes(node, max(1, rank))]
    widest = max(len(_dims(value) or []) for value in node.inputs)
    for i, value in enumerate(node.inputs):
        if value is not None and value in varying:
            dims = _dims(value) or []
            ones = [1] * (widest - len(dims)) if node.op_type in _BROADCASTS else []
            node.replace_input_with(i, reshape(op, value, -1, *ones, *dims))
    if node.op_type == "Transpose":
        order = node.attributes.get_ints("perm", range(rank)[::-1])
        node.attributes.add(ir.AttrInt64s("perm", [0, *(axis + 1 for axis in order)]))
    elif node.op_type in _AXIS:
        node.attributes.add(ir.AttrInt64("axis", axes[0]))
    elif "axes" in node.attributes:  # A graph that could not be brought to our opset.
        node.attributes.add(ir.AttrInt64s("axes", axes))
    elif axes:
        place = 3 if node.op_type == "Slice" else 1
        node.resize_inputs(max(len(node.inputs), place + 1))
        node.replace_input_with(place, literal(op, axes, np.int64))
    for value in node.outputs:
        after: Any = TapeBuilder()
        uses, dims = list(value.uses()), _dims(value) or []
        merged = reshape(after, value, -1, *dims[1:])
        node.append(after.nodes)
        for consumer, i in uses:
            consumer.replace_input_with(i, merged)
        assert node.graph
        if value.is_graph_output():
            node.graph.outputs[0] = merged
        merged.name, value.name = value.name, f"{value.name}.lifted"
        merged.type, merged.shape, value.shape = value.type, value.shape, None
        varying[merged] = varying.pop(value)
