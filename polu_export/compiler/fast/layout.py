"""Element-wise operators commute with a transpose, so chains of layers can stay channels last.

Below, F moves the channels first and L moves them last. What does not cancel is moved up to the
convolution, where onnxruntime merges it with the reorder that it does anyway.
"""

from typing import Any

import onnx_ir as ir

from polu_export.compiler.fast.matching import in_place_of, match_polu, same_polu
from polu_export.graph.rules import Rule
from polu_export.graph.tools import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, constant, literal


def _moved_back(op: Any, x: Any) -> Any:
    return op.Transpose(x, perm=list(TO_CHANNELS_FIRST))


def _last_polu(op: Any, polu: ir.Value, x: ir.Value, exponent: ir.Value) -> Any:
    values = constant(exponent)
    assert values is not None
    return same_polu(op, polu, x, literal(op, values.ravel()))


class _PastPolu(Rule):
    def refusal(self, exponent: ir.Value, **_: ir.Value) -> str | None:
        values = constant(exponent)
        by_channel = values is not None and values.shape[1:] == (1, 1)
        return None if by_channel else "the exponent does not follow axis 1"


class SinkPastPolu(_PastPolu):
    """PoLU(F x) = F PoLU(x)."""

    shares_nodes = True

    def pattern(self, op: Any, x: Any, exponent: Any) -> Any:
        return match_polu(op, _moved_back(op, x), exponent)

    def rewrite(self, op: Any, x: ir.Value, exponent: ir.Value, polu: ir.Value) -> Any:
        return in_place_of(op, polu, _last_polu(op, polu, x, exponent))


class SinkPastSum(Rule):
    """F x + F y = F (x + y)."""

    shares_nodes = True

    def pattern(self, op: Any, x: Any, y: Any) -> Any:
        return op.Add(_moved_back(op, x), _moved_back(op, y), _outputs=["total"])

    def rewrite(self, op: Any, x: ir.Value, y: ir.Value, total: ir.Value) -> Any:
        return in_place_of(op, total, op.Add(x, y))


class CancelTransposes(Rule):
    """L F x = x."""

    shares_nodes = True

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Transpose(_moved_back(op, x), perm=list(TO_CHANNELS_LAST))

    def rewrite(self, op: Any, x: ir.Value) -> Any:
        return op.Identity(x)


class HoistPastPolu(_PastPolu):
    """L PoLU(x) = PoLU(L x)."""

    def pattern(self, op: Any, x: Any, exponent: Any) -> Any:
        return op.Transpose(match_polu(op, x, exponent), perm=list(TO_CHANNELS_LAST))

    def rewrite(self, op: Any, x: ir.Value, exponent: ir.Value, polu: ir.Value) -> Any:
        return _last_polu(op, polu, op.Transpose(x, perm=TO_CHANNELS_LAST), exponent)
