"""One convolution from codes to codes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.compiler.int8.coding import Coded, Coding, round_kernel
from polu_export.graph.tools import literal
from polu_export.util.arrays import Array, per_channel


def convolve(
    op: Any,
    source: Coded,
    coding: Coding,
    *,
    kernel: Array,
    bias: Array,
    mean: Array,
    coverage: Array,
    attributes: Mapping[str, Any],
) -> ir.Value:
    """The result in `coding`. The source's coding must be uniform.

    `mean` is each input channel's on the calibration images, and `coverage` is `tap_coverage`'s.
    """
    # Each channel's own scale and offset go into its weight scale and bias, at no cost.
    bias = bias + coding.offset * coding.scale
    input_scale = source.coding.scale.astype(np.float64)
    least_step = (np.abs(bias) + coding.scale) / input_scale / 2**30  # The bias must fit int32.
    weights, step = round_kernel(kernel, least_step, coverage)
    # Take out what the rounded weights add to the output on average.
    mean = mean.reshape(-1, kernel.shape[1])
    mean = mean.repeat(len(kernel) // len(mean), axis=0)  # Each output sees its group.
    error = (weights * per_channel(step, kernel.ndim + 1) - kernel) * coverage
    bias = bias - (error.reshape(*kernel.shape[:2], -1).sum(axis=2) * mean).sum(axis=1)
    codes: ir.Value = op.QLinearConv(
        source.codes,
        *source.coding.literals(op),
        literal(op, weights, np.int8),
        literal(op, step / coding.scale),
        literal(op, 0, np.int8),
        literal(op, 1),
        literal(op, 0, np.uint8),
        literal(op, np.rint(bias / (input_scale * step)), np.int32),
        **attributes,
    )
    return codes
