"""The tail of a kernel.

Halide lets the compiler assume that no float is NaN or infinite, so whatever must hold for those
is decided on their bits, or strictly.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import halide as hl

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.kernels.curves import gated, sigmoid, tanh
from polu_export.compiler.native.kernels.polu import logarithm, nearest, polu
from polu_export.compiler.native.specs import Kernel
from polu_export.runtime.tracing import Probe

LOWEST = -3.4028234e38


def _truth(condition: Expr) -> Expr:
    return hl.select(condition, hl.f32(1), hl.f32(0))


OPERATIONS: dict[str, Callable[..., Expr]] = {
    "Abs": hl.abs,
    "Add": operator.add,
    "Div": lambda a, b: hl.strict_float(a / b),
    "Erf": hl.erf,
    "Exp": hl.exp,
    "Gelu": partial(gated, "gelu"),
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
    "Sigmoid": sigmoid,
    "Silu": lambda a: a * sigmoid(a),
    "Sqrt": hl.sqrt,
    "Sub": lambda a, b: hl.strict_float(a - b),
    "Tanh": tanh,
    "Where": lambda condition, a, b: hl.select(condition != 0, a, b),
}
LONG = {"Erf", "Exp", "Gelu", "Log", "PoLU", "Pow", "Sigmoid", "Silu", "Tanh"}
_ROUGH = OPERATIONS | {"Gelu": partial(gated, "rough gelu"), "Silu": partial(gated, "rough silu")}


def to_codes(value: Expr, dtype: str) -> Expr:
    """A byte is cut down to a whole number, so its value must come with a half added."""
    if dtype == "uint8":
        return hl.u8(hl.i32(value))
    return hl.i16(nearest(value))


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
