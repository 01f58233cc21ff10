"""Element-wise operators commute with a transpose, so chains of layers can stay channels last.

`sink` moves transposes back to channels-first past PoLU and sums, `cancel` removes the pairs that
meet, and `hoist` moves what is left up to the convolution, where onnxruntime merges it with the
reorder that it does anyway.
"""

from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import RewriteRule

from polu_export.compiler.fast.matching import in_place_of, match_polu, same_polu, unless
from polu_export.graph.tools import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, constant, literal


def _moved_back(op: Any, x: Any) -> Any:
    return op.Transpose(x, perm=list(TO_CHANNELS_FIRST))


def _exponent_not_by_channel(exponent: ir.Value, **_: ir.Value) -> str | None:
    values = constant(exponent)
    by_channel = values is not None and values.shape[1:] == (1, 1)
    return None if by_channel else "the exponent does not follow axis 1"


def _last_polu(op: Any, polu: ir.Value, x: ir.Value, exponent: ir.Value) -> Any:
    values = constant(exponent)
    assert values is not None
    return same_polu(op, polu, x, literal(op, values.ravel()))


def _polu_after_transpose(op: Any, x: Any, exponent: Any) -> Any:
    return match_polu(op, _moved_back(op, x), exponent)


def _transpose_after_polu(op: Any, x: ir.Value, exponent: ir.Value, polu: ir.Value) -> Any:
    return in_place_of(op, polu, _last_polu(op, polu, x, exponent))


def _sum_after_transposes(op: Any, x: Any, y: Any) -> Any:
    return op.Add(_moved_back(op, x), _moved_back(op, y), _outputs=["total"])


def _transpose_after_sum(op: Any, x: ir.Value, y: ir.Value, total: ir.Value) -> Any:
    return in_place_of(op, total, op.Add(x, y))


def _there_and_back(op: Any, x: Any) -> Any:
    return op.Transpose(_moved_back(op, x), perm=list(TO_CHANNELS_LAST))


def _nothing(op: Any, x: ir.Value) -> Any:
    return op.Identity(x)


def _polu_then_transpose(op: Any, x: Any, exponent: Any) -> Any:
    return op.Transpose(match_polu(op, x, exponent), perm=list(TO_CHANNELS_LAST))


def _transpose_then_polu(op: Any, x: ir.Value, exponent: ir.Value, polu: ir.Value) -> Any:
    return _last_polu(op, polu, op.Transpose(x, perm=TO_CHANNELS_LAST), exponent)


_by_channel = unless(_exponent_not_by_channel)
sink = [
    RewriteRule(_polu_after_transpose, _transpose_after_polu, _by_channel, remove_nodes=False),
    RewriteRule(_sum_after_transposes, _transpose_after_sum, remove_nodes=False),
]
cancel = [RewriteRule(_there_and_back, _nothing, remove_nodes=False)]
hoist = [RewriteRule(_polu_then_transpose, _transpose_then_polu, _by_channel)]
