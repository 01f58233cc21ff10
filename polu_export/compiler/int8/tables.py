"""An activation as a table.

After a quantised convolution a channel has 256 possible values, so the activation and the next
quantisation are one look-up in a [256, channels] table.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.graph.tools import literal, reshape
from polu_export.util.arrays import Array


def look_up(
    op: Any, table: Array, codes: ir.Value, shape: tuple[int, ...], fixed_size: bool
) -> Any:
    """onnxruntime runs int8 convolutions channels last, so these transposes cancel at load."""
    rank = len(shape) + 1
    last = op.Transpose(codes, perm=(0, *range(2, rank), 1))
    rows = op.Cast(reshape(op, last, -1, shape[0]), to=ir.DataType.INT32)
    if table.dtype == np.uint8:  # It gathers 16-bit entries faster, even with the cast back.
        found = op.GatherElements(literal(op, table, np.uint16), rows, axis=0)
        found = op.Cast(found, to=ir.DataType.UINT8)
    else:
        found = op.GatherElements(literal(op, table), rows, axis=0)
    sizes = literal(op, [-1, *shape[1:], shape[0]], np.int64) if fixed_size else op.Shape(last)
    found = op.Reshape(found, sizes)
    return op.Transpose(found, perm=(0, rank - 1, *range(1, rank - 1)))
