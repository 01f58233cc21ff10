"""Which nodes can run in int8, and what they compute."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from polu_export.compiler.linear import Linear
from polu_export.graph.tools import channel_values, constant, item_shape
from polu_export.util.arrays import Array
from polu_ops import OP_TYPE, reference
from polu_ops.function import variant_of


def activation_of(node: ir.Node) -> Callable[[Array], Array] | None:
    """The node as a function of [values, channels], if a table can hold it."""
    shape = item_shape(node.inputs[0]) if node.inputs else None
    if shape is None:
        return None
    if node.op_type in (OP_TYPE, "PRelu"):
        values = channel_values(constant(node.inputs[1]), len(shape) + 1)
        if values is None:
            return None
        if node.op_type == OP_TYPE:
            return lambda x: reference.polu(x, values, variant_of(node))
        return lambda x: np.where(x < 0, x * values, x)
    match node.op_type:
        case "Relu":
            return lambda x: np.maximum(x, 0)
        case "Clip" if is_rectifier(node):
            return lambda x: np.clip(x, 0, constant(node.inputs[2]))
        case "LeakyRelu":
            return lambda x: np.where(x < 0, x * node.attributes.get_float("alpha", 0.01), x)
        case "Elu":
            alpha = node.attributes.get_float("alpha", 1.0)
            return lambda x: np.where(x < 0, alpha * np.expm1(x.clip(max=0)), x)
    return None


def is_rectifier(node: ir.Node) -> bool:
    """ReLU, or ReLU with a ceiling."""
    if node.op_type != "Clip" or len(node.inputs) < 3:
        return node.op_type == "Relu"
    low, high = map(constant, node.inputs[1:])
    return bool(low == 0 and high is not None and high > 0)


def gives_codes(layer: Linear) -> bool:
    """A dense layer gives floats, which are more exact, unless a table follows it."""
    after = layer.node.outputs[0].consumers()
    tabled = layer.axis == 1 and any(activation_of(n) and not is_rectifier(n) for n in after)
    return layer.node.op_type == "Conv" or tabled
