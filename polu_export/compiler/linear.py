"""Convolutions and dense layers, as one kind of layer."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from polu_export.graph.tools import constant, item_shape
from polu_export.graph.windows import window_of
from polu_export.util.arrays import Array, per_channel


@dataclass(frozen=True, eq=False)
class Linear:
    """A dense layer is seen as a 1x1 convolution."""

    node: ir.Node
    kernel: Array  # [outputs, inputs of a group, *taps]
    bias: Array
    axis: int  # of the channels: 1, or -1 for a dense layer over tokens

    @classmethod
    def of(cls, node: ir.Node) -> "Linear | None":
        """None unless the node multiplies channels by constant weights."""
        if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
            return None
        x, given, dense = node.inputs[0], node.attributes, node.op_type != "Conv"
        rank = len(x.shape or ()) if x else 0
        arrays = [constant(value) for value in node.inputs[1:] if value is not None]
        weights = [array for array in arrays if array is not None]
        known = rank > 1 if dense else item_shape(x) and item_shape(node.outputs[0])
        if not known or len(weights) < len(arrays):
            return None
        kernel, bias = weights[0], weights[1] if weights[1:] else np.zeros(1)
        if dense:
            if kernel.ndim != 2 or given.get_int("transA"):
                return None
            kernel = (kernel if given.get_int("transB") else kernel.T)[:, :, None, None]
            alpha, beta = (given.get_float(name, 1.0) for name in ("alpha", "beta"))
            kernel, bias = kernel if alpha == 1 else kernel * alpha, bias * beta
        if bias.size not in (1, len(kernel)):
            return None
        axis = -1 if dense and rank > 2 else 1
        return cls(node, kernel, np.broadcast_to(bias.ravel(), len(kernel)), axis)

    @property
    def name(self) -> str:
        return str(self.node.outputs[0].name)

    @property
    def source(self) -> tuple[str, int]:
        assert self.node.inputs[0]
        return str(self.node.inputs[0].name), self.axis

    @property
    def result(self) -> tuple[str, int]:
        return self.name, self.axis

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def taps(self) -> Array:
        """The kernel as [outputs, inputs of a group, taps]."""
        return self.kernel.reshape(*self.kernel.shape[:2], -1)

    def by_input(self, values: Array) -> Array:
        """One value for each input channel, or one for all, as [outputs, inputs of a group]."""
        outputs, depth = self.kernel.shape[:2]
        grouped = np.broadcast_to(values, self.groups * depth).reshape(self.groups, 1, depth)
        return np.broadcast_to(grouped, (self.groups, outputs // self.groups, depth)).reshape(
            -1, depth
        )

    def spread(self, values: Array) -> Array:
        """One value for each output channel, shaped to broadcast against the output."""
        return (
            values
            if self.axis == -1
            else per_channel(values, len(self.node.outputs[0].shape or ()))
        )

    def coverage(self) -> Array:
        """For each tap, the share of outputs at which it misses the padding."""
        if self.node.op_type != "Conv":
            return np.ones(1)
        ends = (self.node.inputs[0], self.node.outputs[0])
        sizes, outputs = (item_shape(value) or () for value in ends)
        coverage, window = np.ones(()), window_of(self.node)
        for axis, count in enumerate(window.taps):
            starts = np.arange(outputs[axis + 1]) * window.strides[axis] - window.before[axis]
            at = np.arange(count)[:, None] * window.dilations[axis] + starts
            inside = (at >= 0) & (at < sizes[axis + 1])
            coverage = np.multiply.outer(coverage, inside.mean(axis=1))
        return coverage.ravel()
