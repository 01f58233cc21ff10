"""The scale of the input, folded into the first convolution."""

from typing import Any

import onnx_ir as ir

from polu_export.compiler.fast.matching import match_conv, not_plain_conv, weights_of
from polu_export.graph.rules import Rule
from polu_export.graph.tools import channel_values, constant, item_shape, literal, producer


class FoldInputScale(Rule):
    """Conv(x / s, w) = Conv(x, w / s) for a scale s per channel.

    The mean that is subtracted before it stays: folded into the bias, it would be wrong wherever
    the kernel overlaps the padding.
    """

    def pattern(self, op: Any, x: Any, scale: Any) -> Any:
        return match_conv(op, op.Div(x, scale))

    def refusal(self, x: ir.Value, scale: ir.Value, conv: ir.Value) -> str | None:
        if channel_values(constant(scale), 4) is None:
            return "the scale is not one constant per channel"
        if item_shape(x) != item_shape(producer(conv).inputs[0]):
            return "the scale broadcasts the input"
        return not_plain_conv(x, conv)

    def rewrite(self, op: Any, x: ir.Value, scale: ir.Value, conv: ir.Value) -> Any:
        kernel, bias = weights_of(conv)
        values = channel_values(constant(scale), 4)
        assert values is not None
        kernel = kernel / values[:, None, None]
        return op.Conv(x, literal(op, kernel), literal(op, bias), **producer(conv).attributes)
