"""`model.fp16.onnx`: weights stored in float16, and widened when the file loads.

The arithmetic stays in float32. CPUs would only emulate float16, and PoLU's power overflows it.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import TapeBuilder

from polu_export.compiler.fast import make_fast
from polu_export.compiler.job import Built, Job
from polu_export.graph.operators import WEIGHTED
from polu_export.graph.rules import Step, transformed
from polu_export.graph.tools import constant, literal, tidy
from polu_export.package.artifacts import Artifact
from polu_export.runtime.engine import open_engine
from polu_export.util.arrays import Array

_LARGEST = 2.0**15  # Each tensor is scaled to reach this, by a power of two, which is exact.


def halved(op: Any, values: Array) -> Any:
    """A constant that is stored in float16."""
    exponent = np.frexp(np.abs(values).max(initial=0) / _LARGEST)[1].clip(-100, 100)
    halves = literal(op, np.ldexp(values, -exponent), np.float16)
    return op.Mul(op.Cast(halves, to=ir.DataType.FLOAT), literal(op, 2.0**exponent))


def store_in_half(model: ir.Model, op_types: Collection[str], least: int = 0) -> None:
    """The constant operands of these operators that have at least `least` values."""
    for node in [node for node in model.graph if node.op_type in op_types]:
        for value in node.inputs[:2]:
            weights = constant(value)
            if (
                value
                and weights is not None
                and weights.dtype == np.float32
                and weights.size >= least
            ):
                op: Any = TapeBuilder()
                widened = halved(op, weights)
                model.graph[0].prepend(op.nodes)
                value.replace_all_uses_with(widened)


def halve(model: ir.Model) -> ir.Model:
    """Winograd's kernels are left out: they are larger, and would magnify the rounding."""
    return transformed(
        make_fast(model, compact=True), [Step(partial(store_in_half, op_types=WEIGHTED)), tidy]
    )


def build(job: Job, artifact: Artifact) -> Built:
    content = job.finish(halve(job.model))
    if job.budget is None:
        return Built(content)
    result = job.budget.judge(open_engine(artifact, content))
    return Built(content, job.budget.require(artifact.key, result))
