"""1x1 convolutions."""

from typing import Any

import onnx_ir as ir

from polu_export.compiler.fast.matching import (
    channels_last,
    in_place_of,
    match_conv,
    not_plain_conv,
    weights_of,
)
from polu_export.graph.rules import Rule
from polu_export.graph.tools import item_shape, literal, producer, reshape
from polu_ops import OP_TYPE


class PointwiseAsGemm(Rule):
    """A 1x1 convolution is a matrix product over pixels, with channels last.

    onnxruntime reorders a tensor into a blocked layout for each Conv and back for each PoLU. A
    Gemm needs neither reorder, once `layout` has cancelled the transposes between neighbours.
    """

    def pattern(self, op: Any, x: Any) -> Any:
        return match_conv(op, x)

    def refusal(self, x: ir.Value, conv: ir.Value) -> str | None:
        if reason := not_plain_conv(x, conv):
            return reason
        node = producer(conv)
        if weights_of(conv)[0].shape[2:] != (1, 1) or any(node.attributes.get_ints("pads", ())):
            return "it is not an unpadded 1x1 convolution"
        if not any(other.op_type == OP_TYPE for other in node.graph or ()):
            return "without PoLU there are no reorders to save"
        return None

    def rewrite(self, op: Any, x: ir.Value, conv: ir.Value) -> Any:
        kernel, bias = weights_of(conv)
        outputs, height, width = item_shape(conv) or ()
        rows = reshape(op, channels_last(op, x), -1, kernel.shape[1])
        product = op.Gemm(rows, literal(op, kernel[:, :, 0, 0].T), literal(op, bias))
        return in_place_of(op, conv, reshape(op, product, -1, height, width, outputs))
