"""GELU in the order that onnxruntime knows."""

from typing import Any

from polu_export.graph.rules import Rule
from polu_export.graph.tools import literal


class GeluOrder(Rule):
    """x (0.5 s) = (x s) 0.5, where s = erf(y) + 1.

    torch writes the first below opset 20, and onnxruntime fuses only the second into one pass.
    """

    def pattern(self, op: Any, x: Any, y: Any) -> Any:
        return op.Mul(x, op.Mul(0.5, op.Add(op.Erf(y), 1.0)))

    def rewrite(self, op: Any, x: Any, y: Any) -> Any:
        return op.Mul(op.Mul(x, op.Add(op.Erf(y), literal(op, 1))), literal(op, 0.5))
