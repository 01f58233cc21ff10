"""Rewrite rules, and pipelines of passes."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import MatchResult, RewritePass, RewriteRuleClassBase

from polu_export.graph.tools import item_shape, tidy

_MOST_ROUNDS = 32


class Rule(RewriteRuleClassBase):
    """`pattern` finds a place, `refusal` may rule it out, and `rewrite` builds what replaces it."""

    shares_nodes = False  # Whether the matched nodes may have other consumers.

    def __init__(self) -> None:
        super().__init__(remove_nodes=not self.shares_nodes)

    def refusal(self, *args: Any, **values: Any) -> str | None:
        """Why the rule does not apply to these values, if it does not."""
        return None

    def check(self, op: Any, *args: Any, **values: Any) -> MatchResult:
        reason = self.refusal(**values)
        return MatchResult().fail(reason) if reason else MatchResult()


class Step(ir.passes.InPlacePass):
    """A function that may change a model in place, as a pass that says whether it did."""

    def __init__(self, change: Callable[[ir.Model], object]) -> None:
        self.change = change

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        before = _state(model)
        self.change(model)
        return ir.passes.PassResult(model, _state(model) != before)


def _state(model: ir.Model) -> list[object]:
    """What later passes can act on. Names, and the symbols for free sizes, are not part of it."""
    return [
        (n, n.op_type, n.inputs, [*n.attributes.values()], [*map(item_shape, n.outputs)])
        for n in model.graph
    ]


def repeated(*passes: ir.passes.PassBase) -> ir.passes.PassBase:
    """These in turn, again and again, until none changes anything."""
    return ir.passes.PassManager([*map(Step, passes)], steps=_MOST_ROUNDS)


def rewrites(*rules: type[Rule]) -> ir.passes.PassBase:
    """One pass that applies `rules` until none applies."""
    apply = RewritePass([rule.rule() for rule in rules])  # type: ignore[no-untyped-call]
    return repeated(Step(lambda model: apply(model).modified and tidy(model)))


def transformed(model: ir.Model, passes: Sequence[ir.passes.PassBase]) -> ir.Model:
    """A copy of `model` after each pass in turn."""
    return ir.passes.PassManager(passes)(model.clone()).model
