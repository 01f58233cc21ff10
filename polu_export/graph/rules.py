"""Rewrite rules, and pipelines of passes."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import MatchResult, RewritePass, RewriteRuleClassBase

from polu_export.graph.tools import tidy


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
    """A function that changes a model in place, as a pass."""

    def __init__(self, change: Callable[[ir.Model], object]) -> None:
        self.change = change

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.change(model)
        return ir.passes.PassResult(model, True)


def rewrites(*rules: type[Rule]) -> Step:
    """One pass that applies all of `rules`."""
    apply = RewritePass([rule.rule() for rule in rules])  # type: ignore[no-untyped-call]
    return Step(lambda model: apply(model).modified and tidy(model))


def transformed(model: ir.Model, passes: Sequence[ir.passes.PassBase]) -> ir.Model:
    """A copy of `model` after each pass in turn."""
    return ir.passes.PassManager(passes)(model.clone()).model
