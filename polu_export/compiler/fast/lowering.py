"""PoLU without its function."""

from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.compiler.fast.matching import match_polu
from polu_export.graph.rules import Rule
from polu_export.graph.tools import constant, item_shape, producer
from polu_ops.function import variant_of
from polu_ops.lowering import lower


class LowerPolu(Rule):
    """`polu::PoLU` equals the plain operators of `polu_ops.lowering`."""

    def pattern(self, op: Any, x: Any, exponent: Any) -> Any:
        return match_polu(op, x, exponent)

    def rewrite(self, op: Any, x: ir.Value, exponent: ir.Value, polu: ir.Value) -> Any:
        values = constant(exponent)
        assert values is not None  # The recogniser makes no PoLU with a computed exponent.
        shape = item_shape(x) or ()
        if len(shape) == 3 and values.ndim == 1 and values.size > 1:
            # Channels last. onnxruntime pays for each repeat of a broadcast, so repeat whole rows.
            values = np.tile(values, (shape[1], 1))
        return lower(op, x, values, variant_of(producer(polu)))
