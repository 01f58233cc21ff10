"""One layer with 8-bit weights: from codes to codes, from codes to floats, or all in floats."""

from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.compiler.fp16 import halved
from polu_export.compiler.integers import Integers
from polu_export.compiler.linear import Linear
from polu_export.compiler.quantization import Quantization, Quantized
from polu_export.compiler.rounding import Rounded, weight_steps
from polu_export.graph.tools import literal, reshape
from polu_export.util.arrays import Array

_FULL_RANGE = 127  # for weights that are only stored as bytes


def convolve(
    op: Any, layer: Linear, source: Quantized, rounded: Rounded, result: Quantization
) -> ir.Value:
    """Each channel's own scale and offset go into its weights and bias, at no cost."""
    dense, (outputs, depth) = layer.node.op_type != "Conv", layer.kernel.shape[:2]
    codes: ir.Value = op.QLinearConv(
        reshape(op, source.codes, -1, depth, 1, 1) if dense else source.codes,
        literal(op, 1),
        literal(op, source.quantization.offset[0], np.uint8),
        literal(op, rounded.weights, np.int8),
        literal(op, rounded.step / result.scale),
        literal(op, 0, np.int8),
        literal(op, 1),
        literal(op, 0, np.uint8),
        literal(
            op, np.rint((rounded.bias + result.offset * result.scale) / rounded.step), np.int32
        ),
        **({} if dense else layer.node.attributes),
    )
    return reshape(op, codes, -1, outputs) if dense else codes


def multiply(op: Any, layer: Linear, source: Quantized, integers: Integers) -> tuple[Any, Array]:
    """A dense layer that gives floats, and its weights' steps. onnxruntime runs it as one node."""
    scale = source.quantization.scale
    step = _in_half(weight_steps(layer, scale))
    rounded = integers.rounded(layer, scale, step, keep_bias=True)
    weights = literal(op, rounded.weights[:, :, 0, 0].T, np.int8)
    zero = literal(op, source.quantization.offset[0], np.uint8)
    total = op.Cast(op.MatMulInteger(source.codes, weights, zero), to=ir.DataType.FLOAT)
    # It does so only if the scale is a product that it cannot work out as the file loads.
    one = op.Min(op.Cast(op.Size(source.codes), to=ir.DataType.FLOAT), literal(op, 1))
    return _with_bias(op, layer, op.Mul(total, op.Mul(one, halved(op, step)))), step


def widen(
    op: Any, layer: Linear, x: ir.Value, scale: Array, integers: Integers
) -> tuple[Any, Array]:
    """The layer in float, with weights that are stored as bytes and widened as the file loads."""
    node, step = layer.node, _in_half(weight_steps(layer, scale, _FULL_RANGE))
    weights = integers.rounded(layer, scale, step, _FULL_RANGE, keep_bias=True).weights
    sizes, ones = layer.by_input(scale), (1,) * (weights.ndim - 2)
    sizes = sizes[:1] if (sizes == sizes[:1]).all() else sizes
    kernel = op.Cast(literal(op, weights, np.int8), to=ir.DataType.FLOAT)
    kernel = op.Mul(kernel, halved(op, step.reshape(-1, 1, *ones)))
    kernel = op.Div(kernel, literal(op, sizes.reshape(*sizes.shape, *ones)))
    if node.op_type == "Conv":
        return op.Conv(x, kernel, literal(op, layer.bias), **node.attributes), step
    matrix = op.Transpose(reshape(op, kernel, *weights.shape[:2]), perm=(1, 0))
    return _with_bias(op, layer, op.MatMul(x, matrix)), step


def _with_bias(op: Any, layer: Linear, total: Any) -> Any:
    return op.Add(total, literal(op, layer.bias)) if layer.bias.any() else total


def _in_half(steps: Array) -> Array:
    """Rounded up to what `halved` stores exactly."""
    steps = np.maximum(steps, steps.max() * 2.0**-28)
    fraction, exponent = np.frexp(steps)
    return np.asarray(np.ldexp(np.ceil(fraction * 2**11) / 2**11, exponent))
