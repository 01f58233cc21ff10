"""What the rewrite rules share."""

from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.graph.layers import NHWC
from polu_export.graph.tools import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    constant,
    item_shape,
    producer,
)
from polu_export.graph.windows import window_of
from polu_export.util.arrays import Array
from polu_ops import DOMAIN


def match_conv(op: Any, x: Any) -> Any:
    return op.Conv(x, _allow_other_inputs=True, _outputs=["conv"])


def match_polu(op: Any, x: Any, exponent: Any) -> Any:
    return op.PoLU(x, exponent, _domain=DOMAIN, _outputs=["polu"])


def same_polu(op: Any, polu: ir.Value, x: ir.Value, exponent: ir.Value) -> Any:
    """The matched PoLU's variant, on other inputs."""
    return op.PoLU(x, exponent, _domain=DOMAIN, **producer(polu).attributes)


def weights_of(conv: ir.Value) -> tuple[Array, Array]:
    """The kernel and the bias (zeros if it has none) of a convolution with constant weights."""
    _, kernel, bias = (*map(constant, producer(conv).inputs), None)[:3]
    assert kernel is not None
    return kernel, np.zeros(len(kernel), np.float32) if bias is None else bias


def computed_weights(conv: ir.Value) -> bool:
    return any(value and constant(value) is None for value in producer(conv).inputs[1:])


def not_plain_conv(x: ir.Value, conv: ir.Value) -> str | None:
    """Why this is not a dense 2-D convolution of stride 1 with constant weights, if it is not."""
    node = producer(conv)
    if len(item_shape(x) or ()) != 3 or item_shape(conv) is None or x.dtype != ir.DataType.FLOAT:
        return "the input is not a float32 image of known size"
    if computed_weights(conv):
        return "the weights are computed"
    window = window_of(node)
    if max(*window.strides, *window.dilations, node.attributes.get_int("group", 1)) > 1:
        return "it is strided, dilated or grouped"
    return None


def channels_last(op: Any, x: ir.Value) -> Any:
    moved = op.Transpose(x, perm=TO_CHANNELS_LAST)
    moved.name = f"{x.name}{NHWC}"
    return moved


def in_place_of(op: Any, old: ir.Value, moved: ir.Value) -> Any:
    """`moved` is `old` with channels last: name it so, for the layer check, and move it back."""
    moved.name = f"{old.name}{NHWC}"
    return op.Transpose(moved, perm=TO_CHANNELS_FIRST)
