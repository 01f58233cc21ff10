"""Rewrites of pooling."""

from math import prod
from typing import Any

import onnx_ir as ir

from polu_export.compiler.fast.matching import match_polu, same_polu
from polu_export.graph.rules import Rule
from polu_export.graph.tools import constant, item_shape, producer
from polu_export.graph.windows import window_of
from polu_ops.function import variant_of


class MaxPoolFirst(Rule):
    """MaxPool(PoLU(x)) = PoLU(MaxPool(x)) for signed PoLU, which is increasing."""

    variant = "signed"

    def pattern(self, op: Any, x: Any, exponent: Any) -> Any:
        return op.MaxPool(match_polu(op, x, exponent), _outputs=["pool"])

    def refusal(self, polu: ir.Value, exponent: ir.Value, **_: ir.Value) -> str | None:
        values = constant(exponent)
        if values is None or values.shape[-1:] > (1,):
            return "the exponent changes within a window"
        return None if variant_of(producer(polu)) == self.variant else f"it is not {self.variant}"

    def rewrite(self, op: Any, x: Any, exponent: Any, polu: ir.Value, pool: ir.Value) -> Any:
        return same_polu(op, polu, op.MaxPool(x, **producer(pool).attributes), exponent)


class ExtremesFirst(MaxPoolFirst):
    """MaxPool(PoLU(x)) = Max(MaxPool(x), PoLU(-MaxPool(-x))) for mirrored PoLU.

    It falls and then rises, so its largest value is at one extreme.
    """

    variant = "mirrored"

    def refusal(self, polu: ir.Value, exponent: ir.Value, **values: ir.Value) -> str | None:
        if prod(producer(values["pool"]).attributes.get_ints("strides", ())) < 4:
            return "it shrinks too little to repay two pools"
        return super().refusal(polu, exponent)

    def rewrite(self, op: Any, x: Any, exponent: Any, polu: ir.Value, pool: ir.Value) -> Any:
        window = producer(pool).attributes
        least = op.Neg(op.MaxPool(op.Neg(x), **window))
        return op.Max(op.MaxPool(x, **window), same_polu(op, polu, least, exponent))


class MaxPoolEdges(Rule):
    """A pool in ceil mode equals one in floor mode with more padding, if padding is not counted.

    Runtimes agree on the second form, and their int8 kernels take it.
    """

    def pattern(self, op: Any, x: Any) -> Any:
        return op.MaxPool(x, ceil_mode=1, _outputs=["pool"])

    def refusal(self, x: ir.Value, pool: ir.Value) -> str | None:
        if item_shape(x) is None or item_shape(pool) is None:
            return "the size is unknown"
        if max(window_of(producer(pool)).dilations) > 1:
            return "it is dilated"
        counts = producer(pool).attributes.get_int("count_include_pad")
        return "its padding counts in the average" if counts else None

    def rewrite(self, op: Any, x: ir.Value, pool: ir.Value) -> Any:
        window = window_of(producer(pool))
        return getattr(op, producer(pool).op_type)(
            x, kernel_shape=window.taps, strides=window.strides, pads=window.before + window.after
        )


class AveragePoolEdges(MaxPoolEdges):
    def pattern(self, op: Any, x: Any) -> Any:
        return op.AveragePool(x, ceil_mode=1, _outputs=["pool"])
