"""Small helpers for reading and building onnx-ir graphs."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from polu_export.util.arrays import Array

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

tidy = ir.passes.Sequential(
    common.IdentityEliminationPass(),
    common.RemoveUnusedNodesPass(),
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
    common.RemoveUnusedFunctionsPass(),
    common.RemoveUnusedOpsetsPass(),
    common.DeduplicateInitializersPass(),
    common.CommonSubexpressionEliminationPass(),
    common.NameFixPass(),
    common.ShapeInferencePass(),
)


def constant(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def literal(op: Any, values: Any, dtype: type = np.float32) -> Any:
    """A constant, built with an onnxscript operator builder."""
    return op.Constant(value=ir.tensor(np.array(values, dtype, order="C")))


def reshape(op: Any, x: ir.Value, *shape: int) -> Any:
    return op.Reshape(x, literal(op, shape, np.int64))


def producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def item_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape without the batch axis, if all of it is known."""
    if value is None or value.shape is None or len(value.shape) < 2:
        return None
    sizes = tuple(size for size in value.shape[1:] if isinstance(size, int))
    return sizes if len(sizes) == len(value.shape) - 1 else None


def known_sizes(value: ir.Value | None) -> list[int]:
    """Its shape for one input, with 1 for the batch and for any other size that is free."""
    return [size if isinstance(size, int) else 1 for size in (value and value.shape) or ()]


def channel_values(array: Array | None, rank: int, axis: int = 1) -> Array | None:
    """The values along `axis`, if `array` at this rank varies along no other axis."""
    if array is None or array.ndim > rank or not array.size:
        return None
    array = array.reshape((1,) * (rank - array.ndim) + array.shape)
    first = array[tuple(slice(None if i == axis else 1) for i in range(rank))]
    return first.ravel() if (array == first).all() else None


def set_input_shape(model: ir.Model, shape: ir.Shape) -> None:
    """Every other shape is worked out anew."""
    model.graph.inputs[0].shape = shape.copy()
    for value in (value for node in model.graph for value in node.outputs):
        value.shape = None
    common.ShapeInferencePass()(model)


def serialize(model: ir.Model) -> bytes:
    content: bytes = ir.to_proto(model).SerializeToString()
    return content
