"""One convolution from codes to codes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.compiler.linear import linear_weights, tap_coverage
from polu_export.compiler.quantization import Quantization, Quantized, mean_error, round_kernel
from polu_export.graph.tools import literal, reshape
from polu_export.util.arrays import Array


def convolve(
    op: Any, node: ir.Node, source: Quantized, quantization: Quantization, mean: Array
) -> ir.Value:
    """`source` must be uniform. `mean` is each input channel's on the calibration images."""
    found = linear_weights(node)
    assert found
    (kernel, bias), dense = found, node.op_type != "Conv"
    coverage = tap_coverage(node)
    # Each channel's own scale and offset go into its weight scale and bias, at no cost.
    bias = bias + quantization.offset * quantization.scale
    input_scale = source.quantization.scale.astype(np.float64)
    # The bias must fit int32.
    least_step = (np.abs(bias) + quantization.scale) / input_scale / 2**30
    weights, step = round_kernel(kernel, least_step, coverage)
    bias = bias - mean_error(kernel, weights, step, coverage, mean)
    codes: ir.Value = op.QLinearConv(
        reshape(op, source.codes, -1, kernel.shape[1], 1, 1) if dense else source.codes,
        *source.quantization.literals(op),
        literal(op, weights, np.int8),
        literal(op, step / quantization.scale),
        literal(op, 0, np.int8),
        literal(op, 1),
        literal(op, 0, np.uint8),
        literal(op, np.rint(bias / (input_scale * step)), np.int32),
        **({} if dense else node.attributes),
    )
    return reshape(op, codes, -1, len(kernel)) if dense else codes
