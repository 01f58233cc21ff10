"""Which nodes can run in int8, and what they compute."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from polu_export.graph.tools import channel_values, constant, item_shape
from polu_export.graph.windows import window_of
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
        case "LeakyRelu":
            return lambda x: np.where(x < 0, x * node.attributes.get_float("alpha", 0.01), x)
        case "Elu":
            alpha = node.attributes.get_float("alpha", 1.0)
            return lambda x: np.where(x < 0, alpha * np.expm1(x.clip(max=0)), x)
    return None


def linear_weights(node: ir.Node) -> tuple[Array, Array] | None:
    """The kernel and bias of a convolution, or of a dense layer seen as a 1x1 convolution.

    The layer that gives the logits is left out: eight bits would make ties between classes.
    """
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.outputs[0].is_graph_output():
        return None
    shape = item_shape(node.inputs[0])
    arrays = [constant(value) for value in node.inputs[1:] if value is not None]
    weights = [array for array in arrays if array is not None]
    if shape is None or item_shape(node.outputs[0]) is None or len(weights) < len(arrays):
        return None
    kernel = weights[0]
    if node.op_type != "Conv":
        scaled = any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
        if len(shape) != 1 or kernel.ndim != 2 or scaled or node.attributes.get_int("transA"):
            return None
        kernel = (kernel if node.attributes.get_int("transB") else kernel.T)[:, :, None, None]
    return kernel, np.broadcast_to(weights[1].ravel() if weights[1:] else 0.0, len(kernel))


def tap_coverage(node: ir.Node, kernel: Array) -> Array:
    """For each tap of the kernel, the share of outputs at which it misses the padding."""
    coverage, taps = np.ones(()), kernel.shape[2:]
    if node.op_type != "Conv":
        return np.ones(taps)
    sizes, outputs = (item_shape(value) or () for value in (node.inputs[0], node.outputs[0]))
    window = window_of(node)
    for axis, count in enumerate(taps):
        starts = np.arange(outputs[axis + 1]) * window.strides[axis] - window.before[axis]
        at = np.arange(count)[:, None] * window.dilations[axis] + starts
        coverage = np.multiply.outer(coverage, ((at >= 0) & (at < sizes[axis + 1])).mean(axis=1))
    return coverage
