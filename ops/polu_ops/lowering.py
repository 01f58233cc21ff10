"""PoLU in plain ONNX operators that onnxruntime has vector code for.

With n = Relu(-x), which is |x| below zero and 0 elsewhere, PoLU(x) = Relu(x) -/+ n^a.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from polu_ops import Variant

# Log(0) is minus infinity, and Exp of that passes through subnormals, which is several times
# slower. Stopping here leaves an error of exp(-80), below 2e-35.
_LOWEST_LOG = -80.0


def lower(op: Any, x: ir.Value, exponent: NDArray[np.float32], variant: Variant) -> Any:
    """Build PoLU with `op`, an onnxscript operator builder."""
    # onnxruntime runs the earlier branch last, and this Relu can then overwrite x.
    positive = op.Relu(x)
    power = _power(op, op.Relu(op.Neg(x)), exponent)
    return (op.Sub if variant == "signed" else op.Add)(positive, power)


def _power(op: Any, base: ir.Value, exponent: NDArray[np.float32]) -> Any:
    match np.unique(exponent).tolist():
        case [0.25]:
            return op.Sqrt(op.Sqrt(base))
        case [0.5]:
            return op.Sqrt(base)
        case [1.0]:
            return base
        case [2.0]:
            return op.Mul(base, base)
    scaled = op.Mul(op.Log(base), op.Constant(value=ir.tensor(exponent)))
    return op.Exp(op.Clip(scaled, op.Constant(value=ir.tensor(np.array(_LOWEST_LOG, np.float32)))))
