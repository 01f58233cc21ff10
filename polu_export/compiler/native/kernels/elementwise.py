"""The tail of a kernel.

Halide lets the compiler assume that no float is NaN or infinite, so whatever must hold for those
is decided on their bits, or strictly.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import halide as hl
import numpy as np

from polu_export.compiler.native.kernels.buffers import TYPES, Expr
from polu_export.compiler.native.kernels.polu import fit, logarithm, polu, polynomial
from polu_export.compiler.native.specs import Kernel
from polu_export.runtime.tracing import Probe

LOWEST = -3.4028234e38
_LOG2_E = math.log2(math.e)


def exp2(t: Expr, rough: bool = False) -> Expr:
    """Of the nearest argument within 100 of zero."""
    t = hl.clamp(t, hl.f32(-100), hl.f32(100))
    part = polynomial(fit("short exp" if rough else "exp"), t - hl.round(t))
    bits = hl.reinterpret(hl.Int(32), part) + (hl.i32(hl.round(t)) << 23)
    return hl.reinterpret(hl.Float(32), bits)


def _sigmoid(x: Expr, rough: bool = False) -> Expr:
    below = 1 + exp2(x * hl.f32(-_LOG2_E), rough)
    return hl.fast_inverse(below) if rough else 1 / below


def _tanh(x: Expr) -> Expr:
    square = x * x
    near_zero = x + x * square * polynomial([-1 / 3, 2 / 15, -17 / 315], square)
    return hl.select(square < hl.f32(0.04), near_zero, 1 - 2 / (exp2(x * hl.f32(2 * _LOG2_E)) + 1))


@cache
def _erfc_fit(degree: int) -> list[float]:
    """log2(erfc u) / u, most closely where an error in it matters most."""
    u = np.linspace(0.01, 4, 400)
    erfc = np.vectorize(math.erfc)(u)
    return list(
        map(float, np.polynomial.polynomial.polyfit(u, np.log2(erfc) / u, degree, w=erfc * u))
    )


def _erf_plus_one(x: Expr, rough: bool = False) -> Expr:
    """Both fits keep falling beyond their range."""
    erfc = exp2(hl.abs(x) * polynomial(_erfc_fit(2 if rough else 7), hl.abs(x)), rough)
    return hl.select(x < 0, erfc, 2 - erfc)


def _truth(condition: Expr) -> Expr:
    return hl.select(condition, hl.f32(1), hl.f32(0))


OPERATIONS: dict[str, Callable[..., Expr]] = {
    "Abs": hl.abs,
    "Add": operator.add,
    "Div": lambda a, b: hl.strict_float(a / b),
    "Erf": hl.erf,
    "ErfPlusOne": _erf_plus_one,
    "Exp": hl.exp,
    "GreaterOrEqual": lambda a, b: _truth(a >= b),
    "Identity": lambda a: a,
    "Less": lambda a, b: _truth(a < b),
    "Log": hl.log,
    "Max": lambda a, b: hl.strict_float(hl.select(a < b, b, a)),
    "Min": lambda a, b: hl.strict_float(hl.select(b < a, b, a)),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Over": lambda a, unit: a * (1 / unit),
    "Pow": hl.pow,
    "PRelu": lambda a, slope: hl.select(a < 0, a * slope, a),
    "Sigmoid": _sigmoid,
    "Sqrt": hl.sqrt,
    "Sub": lambda a, b: hl.strict_float(a - b),
    "Tanh": _tanh,
    "Where": lambda condition, a, b: hl.select(condition != 0, a, b),
}
_ROUGH = OPERATIONS | {
    name: partial(OPERATIONS[name], rough=True) for name in ("ErfPlusOne", "Sigmoid")
}


def to_codes(value: Expr, dtype: str) -> Expr:
    """A byte is cut down to a whole number, so its value must come with a half added."""
    return hl.cast(TYPES[dtype], hl.i32(value if dtype == "uint8" else hl.round(value)))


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

    def masked(value: Expr, zero: Expr) -> Expr:
        return value if inside is None else hl.select(inside, value, zero)

    for operation in kernel.tail:
        if operation.kind in ("core", "load"):
            value = hl.f32(loads[operation.operands[0]] if operation.operands else core)
        else:
            x, *rest = (values[i] for i in operation.operands)
            if operation.kind == "Quantize":
                factor, offset, low, high, zero = rest
                codes = hl.min(hl.max(x * factor + offset, low), high)
                return to_codes(masked(codes, zero), kernel.output.dtype), halfway
            if operation.power:
                halfway = hl.Func("halfway")
                halfway[variables] = logarithm(x, rest[0], operation.power, probe)
                value = polu(x, hl.Expr(halfway[variables]), operation.power, probe)
            else:
                value = (_ROUGH if kernel.rough else OPERATIONS)[operation.kind](x, *rest)
        # A function of its own keeps strictness from spreading to the operands.
        named = hl.Func()
        named[variables] = value
        values.append(hl.Expr(named[variables]))
        if operation.power and not operation.power.rough and operation is not kernel.tail[-1]:
            shown = values[-1]
    last = values[-1] if shown is None else hl.select(probe.early != 0, shown, values[-1])
    return masked(last, hl.f32(0)), halfway
