"""From `model.onnx` to `model.fast.onnx`. Each module here holds one family of rewrites."""

import onnx_ir as ir

from polu_export.compiler.fast import (
    attention,
    gelu,
    input_scale,
    layout,
    lowering,
    pointwise,
    pooling,
    winograd,
)
from polu_export.graph.rules import rewrites, transformed

POOL_FIRST = rewrites(pooling.MaxPoolFirst)
# What every faster ONNX file starts with.
SHARED = (POOL_FIRST, rewrites(pooling.MaxPoolEdges, pooling.AveragePoolEdges))
UNMASKED = (rewrites(attention.EmptyMask), rewrites(attention.UnguardedSoftmax))
WINOGRAD = rewrites(winograd.Winograd)
LOWERING = rewrites(lowering.LowerPolu)
FAST = (
    *SHARED,
    rewrites(pooling.ExtremesFirst),
    rewrites(input_scale.FoldInputScale),
    rewrites(gelu.GeluOrder),
    *UNMASKED,
    WINOGRAD,
    rewrites(pointwise.PointwiseAsGemm),
    rewrites(layout.SinkPastPolu, layout.SinkPastSum),
    rewrites(layout.CancelTransposes),
    rewrites(layout.HoistPastPolu),
    LOWERING,
)


def make_fast(model: ir.Model, compact: bool = False) -> ir.Model:
    """With `compact`, no kernel grows."""
    return transformed(model, [step for step in FAST if not (compact and step is WINOGRAD)])
