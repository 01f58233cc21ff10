"""`polu::PoLU` becomes the plain operators of `polu_ops.lowering`."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import RewriteRule

from polu_export.compiler.fast.matching import match_polu
from polu_export.graph.tools import constant, item_shape, producer
from polu_ops.function import variant_of
from polu_ops.lowering import lower


def _plain_operators(op: Any, x: ir.Value, exponent: ir.Value, polu: ir.Value) -> Any:
    values = constant(exponent)
    assert values is not None  # The recogniser makes no PoLU with a computed exponent.
    shape = item_shape(x) or ()
    if len(shape) == 3 and values.ndim == 1 and values.size > 1:
        # Channels last. onnxruntime pays for each repeat of a broadcast, so repeat whole rows.
        values = np.tile(values, (shape[1], 1))
    return lower(op, x, values, variant_of(producer(polu)))


rules = [RewriteRule(match_polu, _plain_operators)]
