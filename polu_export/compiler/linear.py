"""Convolutions and dense layers, as one kind of layer."""

import numpy as np
import onnx_ir as ir

from polu_export.graph.tools import constant, item_shape
from polu_export.graph.windows import window_of
from polu_export.util.arrays import Array


def linear_weights(node: ir.Node) -> tuple[Array, Array] | None:
    """The kernel and bias of a convolution, or of a dense layer seen as a 1x1 convolution."""
    if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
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


def tap_coverage(node: ir.Node) -> Array:
    """For each tap of the kernel, the share of outputs at which it misses the padding."""
    if node.op_type != "Conv":
        return np.ones((1, 1))
    sizes, outputs = (item_shape(value) or () for value in (node.inputs[0], node.outputs[0]))
    coverage, window = np.ones(()), window_of(node)
    for axis, count in enumerate(window.taps):
        starts = np.arange(outputs[axis + 1]) * window.strides[axis] - window.before[axis]
        at = np.arange(count)[:, None] * window.dilations[axis] + starts
        coverage = np.multiply.outer(coverage, ((at >= 0) & (at < sizes[axis + 1])).mean(axis=1))
    return coverage
