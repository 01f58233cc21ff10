"""What the rewrite rules share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import MatchResult

from polu_export.graph.layers import NHWC
from polu_export.graph.tools import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    attribute,
    constant,
    item_shape,
    producer,
)
from polu_export.util.arrays import Array
from polu_ops import DOMAIN


def unless(objection: Callable[..., str | None]) -> Callable[..., MatchResult]:
    """Make a rule's condition from a function that says why the rule does not apply."""

    def condition(_context: object, **values: Any) -> MatchResult:
        reason = objection(**values)
        return MatchResult().fail(reason) if reason else MatchResult()

    return condition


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
    steps = {*attribute(node, "strides", ()), *attribute(node, "dilations", ())}
    if steps - {1} or attribute(node, "group", 1) != 1:
        return "it is strided, dilated or grouped"
    return None if attribute(node, "auto_pad", "NOTSET") == "NOTSET" else "its padding is implicit"


def channels_last(op: Any, x: ir.Value) -> Any:
    moved = op.Transpose(x, perm=TO_CHANNELS_LAST)
    moved.name = f"{x.name}{NHWC}"
    return moved


def in_place_of(op: Any, old: ir.Value, moved: ir.Value) -> Any:
    """`moved` is `old` with channels last: name it so, for the layer check, and move it back."""
    moved.name = f"{old.name}{NHWC}"
    return op.Transpose(moved, perm=TO_CHANNELS_FIRST)
