"""The tail of a kernel.

Halide lets the compiler assume that no float is NaN or infinite, so whatever must hold for those
is decided on their bits, or strictly.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import halide as hl

from polu_export.compiler.native.kernels.buffers import TYPES, Expr
from polu_export.compiler.native.kernels.polu import logarithm, polu, polynomial
from polu_export.compiler.native.specs import Kernel
from polu_export.runtime.tracing import Probe


def _bounded_exp(x: Expr) -> Expr:
    return hl.exp(hl.clamp(x, hl.f32(-80), hl.f32(80)))


def _tanh(x: Expr) -> Expr:
    square = x * x
    near_zero = x + x * square * polynomial([-1 / 3, 2 / 15, -17 / 315], square)
    return hl.select(square < hl.f32(0.04), near_zero, 1 - 2 / (_bounded_exp(2 * x) + 1))


def _truth(condition: Expr) -> Expr:
    return hl.select(condition, hl.f32(1), hl.f32(0))


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "Abs": hl.abs,
    "Add": operator.add,
    "Div": lambda a, b: hl.strict_float(a / b),
    "Erf": hl.erf,
    "Exp": hl.exp,
    "GreaterOrEqual": lambda a, b: _truth(a >= b),
    "Identity": lambda a: a,
    "Less": lambda a, b: _truth(a < b),
    "Log": hl.log,
    "Max": lambda a, b: hl.strict_float(hl.select(a < b, b, a)),
    "Min": lambda a, b: hl.strict_float(hl.select(b < a, b, a)),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Pow": hl.pow,
    "PRelu": lambda a, slope: hl.select(a < 0, a * slope, a),
    "Sigmoid": lambda a: 1 / (1 + _bounded_exp(-a)),
    "Sqrt": hl.sqrt,
    "Sub": lambda a, b: hl.strict_float(a - b),
    "Tanh": _tanh,
    "Where": lambda condition, a, b: hl.select(condition != 0, a, b),
}


def quantize(scaled: Expr, low: Expr, high: Expr, dtype: str) -> Expr:
    """A byte is cut down to a whole number, so its `scaled` must come with a half added."""
    within = hl.min(hl.max(scaled, low), high)
    return hl.cast(TYPES[dtype], hl.i32(within if dtype == "uint8" else hl.round(within)))


def apply_tail(
    kernel: Kernel,
    core: Expr,
    loads: Sequence[Expr],
    probe: Probe,
    variables: Sequence[Any],
    inside: Expr = None,
) -> tuple[Expr, Any]:
    """The value to store, and the function that holds the first half of a PoLU, if there is one.

    Where `inside` is false, the value is the one that stands for zero.
    """
    shown = halfway = None
    values: list[Expr] = []

    def masked(value: Expr) -> Expr:
        return value if inside is None else hl.select(inside, value, hl.f32(0))

    for operation in kernel.tail:
        if operation.kind in ("core", "load"):
            value = hl.f32(loads[operation.operands[0]] if operation.operands else core)
        else:
            x, *rest = (values[i] for i in operation.operands)
            if operation.kind == "Quantize":
                factor, zero, low, high = rest
                return quantize(masked(x) * factor + zero, low, high, kernel.output.dtype), halfway
            if operation.power:
                halfway = hl.Func("halfway")
                halfway[variables] = logarithm(x, rest[0], operation.power, probe)
                value = polu(x, hl.Expr(halfway[variables]), operation.power, probe)
            else:
                value = _OPERATIONS[operation.kind](x, *rest)
        # A function of its own keeps strictness from spreading to the operands.
        named = hl.Func()
        named[variables] = value
        values.append(hl.Expr(named[variables]))
        if operation.power and not operation.power.rough and operation is not kernel.tail[-1]:
            shown = values[-1]
    last = values[-1] if shown is None else hl.select(probe.early != 0, shown, values[-1])
    return masked(last), halfway
