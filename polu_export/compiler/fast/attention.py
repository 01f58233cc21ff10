"""Attention without a mask that hides nothing, and without the guard that masks need."""

from typing import Any

import onnx_ir as ir

from polu_export.graph.rules import Rule
from polu_export.graph.tools import constant, item_shape, producer


class EmptyMask(Rule):
    """s + Where(m, 0, _) = s where m is true throughout, as transformers writes it for pictures."""

    shares_nodes = True

    def pattern(self, op: Any, scores: Any, shown: Any, size: Any, zero: Any, low: Any) -> Any:
        return op.Add(scores, op.Where(op.Expand(shown, size), zero, low), _outputs=["total"])

    def refusal(self, scores: ir.Value, total: ir.Value, **values: ir.Value) -> str | None:
        shown, zero = constant(values["shown"]), constant(values["zero"])
        if shown is None or zero is None or not shown.all() or zero.any():
            return "it may hide something"
        same = item_shape(scores) and item_shape(scores) == item_shape(total)
        return None if same else "it broadcasts the scores"

    def rewrite(self, op: Any, scores: Any, **_: Any) -> Any:
        return op.Identity(scores)


class UnguardedSoftmax(Rule):
    """Where(IsNaN(p), 0, p) = p for p = Softmax(q k), since without a mask no row is all -inf."""

    shares_nodes = True

    def pattern(self, op: Any, p: Any, zero: Any) -> Any:
        return op.Where(op.IsNaN(p), zero, p)

    def refusal(self, p: ir.Value, **_: ir.Value) -> str | None:
        softmax = p.producer()
        if not softmax or softmax.op_type != "Softmax" or not (scores := softmax.inputs[0]):
            return "it guards no softmax"
        return (
            None if scores.producer() and producer(scores).op_type == "MatMul" else "it has a mask"
        )

    def rewrite(self, op: Any, p: Any, zero: Any) -> Any:
        return op.Identity(p)
