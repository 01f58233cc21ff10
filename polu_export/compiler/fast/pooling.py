"""Rewrites of pooling.

MaxPool(PoLU(x)) = PoLU(MaxPool(x)) for signed PoLU, which is increasing. Mirrored PoLU falls and
then rises, so its largest value is at one extreme: Max(MaxPool(x), PoLU(-MaxPool(-x))).

A pool in ceil mode equals one in floor mode with more padding at the end, as long as padding is
not counted. Runtimes agree on the second form, and their int8 kernels take it.
"""

from math import prod
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import RewriteRule

from polu_export.compiler.fast.matching import match_polu, same_polu, unless
from polu_export.graph.tools import attribute, item_shape, producer
from polu_ops.function import variant_of


def _pool_after_polu(op: Any, x: Any, exponent: Any) -> Any:
    return op.MaxPool(match_polu(op, x, exponent), _outputs=["pool"])


def _not_increasing(polu: ir.Value, **_: ir.Value) -> str | None:
    return "mirrored PoLU is not increasing" if variant_of(producer(polu)) != "signed" else None


def _polu_after_pool(
    op: Any, x: ir.Value, exponent: ir.Value, polu: ir.Value, pool: ir.Value
) -> Any:
    return same_polu(op, polu, op.MaxPool(x, **producer(pool).attributes), exponent)


max_pool_first = [RewriteRule(_pool_after_polu, _polu_after_pool, unless(_not_increasing))]


def _not_worth_two_pools(polu: ir.Value, pool: ir.Value, **_: ir.Value) -> str | None:
    if variant_of(producer(polu)) != "mirrored":
        return "one pool will do"
    return None if prod(attribute(producer(pool), "strides", ())) >= 4 else "it shrinks too little"


def _polu_of_extremes(
    op: Any, x: ir.Value, exponent: ir.Value, polu: ir.Value, pool: ir.Value
) -> Any:
    window = producer(pool).attributes
    least = op.Neg(op.MaxPool(op.Neg(x), **window))
    return op.Max(op.MaxPool(x, **window), same_polu(op, polu, least, exponent))


extremes_first = [RewriteRule(_pool_after_polu, _polu_of_extremes, unless(_not_worth_two_pools))]


def _ceil_max(op: Any, x: Any) -> Any:
    return op.MaxPool(x, ceil_mode=1, _outputs=["pool"])


def _ceil_average(op: Any, x: Any) -> Any:
    return op.AveragePool(x, ceil_mode=1, _outputs=["pool"])


def _edges_unknown(x: ir.Value, pool: ir.Value) -> str | None:
    node = producer(pool)
    if item_shape(x) is None or item_shape(pool) is None:
        return "the size is unknown"
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or {*attribute(node, "dilations", ())} - {
        1
    }:
        return "it is dilated or its padding is implicit"
    return "its padding counts in the average" if attribute(node, "count_include_pad") else None


def _padded_pool(op: Any, x: ir.Value, pool: ir.Value) -> Any:
    node = producer(pool)
    kernel = attribute(node, "kernel_shape")
    strides = attribute(node, "strides", [1] * len(kernel))
    starts = attribute(node, "pads", [0] * len(kernel))[: len(kernel)]
    sizes = zip((item_shape(x) or ())[1:], (item_shape(pool) or ())[1:], strict=True)
    ends = [
        max(0, (outputs - 1) * stride + width - start - inputs)
        for (inputs, outputs), stride, width, start in zip(
            sizes, strides, kernel, starts, strict=True
        )
    ]
    return getattr(op, node.op_type)(x, kernel_shape=kernel, strides=strides, pads=[*starts, *ends])


explicit_edges = [
    RewriteRule(pattern, _padded_pool, unless(_edges_unknown))
    for pattern in (_ceil_max, _ceil_average)
]
