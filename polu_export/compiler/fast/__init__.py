"""From `model.onnx` to `model.fast.onnx`. Each module here holds one family of rewrites."""

from collections.abc import Sequence

import onnx_ir as ir
from onnxscript.rewriter import RewritePass, RewriteRule

from polu_export.compiler.fast import input_scale, layout, lowering, pointwise, pooling, winograd
from polu_export.graph.tools import tidy

# What the float and the int8 file both start with.
SHARED = (pooling.max_pool_first, pooling.explicit_edges)
FAST = (
    *SHARED,
    pooling.extremes_first,
    input_scale.rules,
    winograd.rules,
    pointwise.rules,
    layout.sink,
    layout.sink,  # Again, for the activation after a residual sum.
    layout.cancel,
    layout.hoist,
    lowering.rules,
)


def rewrite(model: ir.Model, stages: Sequence[Sequence[RewriteRule]]) -> ir.Model:
    """A copy of `model` with each stage's rules applied in turn."""
    passes = [step for rules in stages for step in (RewritePass(rules), tidy)]
    return ir.passes.Sequential(*passes)(model.clone()).model


def make_fast(model: ir.Model, compact: bool = False) -> ir.Model:
    """With `compact`, no kernel grows."""
    return rewrite(model, [rules for rules in FAST if not (compact and rules is winograd.rules)])
