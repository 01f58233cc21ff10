"""The tail of a kernel.

Halide lets the compiler assume that no float is NaN or infinite, so whatever must hold for those
is decided on their bits, or strictly.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import halide as hl
import numpy as np

from polu_export.compiler.native.kernels.buffers import TYPES, Buffer, Expr, Probe
from polu_export.compiler.native.specs import Kernel, Power

_FLOAT, _INT, _BITS = hl.Float(32), hl.Int(32), hl.UInt(32)
_MAGNITUDE, _MANTISSA = 2**31 - 1, 2**23 - 1
_ROOT_HALF = 0x3F3504F3  # the bits of 0.7071, so that mantissas are centred on 1
_SMALLEST_NORMAL = 2**23


@cache
def _fit(name: str, degree: int) -> list[float]:
    function, low, high = {
        "log": (lambda u: np.log2(1 + u) / u, 0.5**0.5 - 1, 2**0.5 - 1),
        "exp": (np.exp2, -0.5, 0.5),
    }[name]
    series = np.polynomial.Chebyshev.interpolate(function, degree, [low, high])
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef))


def _polynomial(coefficients: Sequence[float], t: Expr, sign: float = 1) -> Expr:
    total = hl.f32(sign * coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * t + hl.f32(sign * coefficient)
    return total


def _power(magnitude: Expr, exponent: Expr, how: Power) -> Expr:
    """The bits of +-|x|^a, as exp2(a log2 |x|), from the bits of a finite |x| above zero."""
    if how.rough:
        centred = magnitude - _ROOT_HALF
    else:  # A subnormal's bits, as a number, are the subnormal times 2^149.
        lifted = hl.reinterpret(_INT, hl.f32(magnitude)) - (_ROOT_HALF + (149 << 23) - 2**32)
        centred = hl.select(magnitude < _SMALLEST_NORMAL, lifted, magnitude - _ROOT_HALF)
    m = hl.reinterpret(_FLOAT, (centred & _MANTISSA) + _ROOT_HALF) - hl.f32(1)
    log = hl.f32(centred >> 23) + m * _polynomial(_fit("log", 3 if how.rough else 7), m)
    t = hl.clamp(exponent * log, hl.f32(-160), hl.f32(130)) if how.steep else exponent * log
    whole = hl.round(t)
    sign = 1 if how.mirrored else -1
    part = _polynomial(_fit("exp", 3 if how.rough else 5), t - whole, sign)
    if not how.steep:
        return hl.reinterpret(_INT, part) + (hl.i32(whole) << 23)
    half = hl.i32(whole) >> 1  # In two steps, so that it overflows and underflows as floats do.
    first = hl.reinterpret(_FLOAT, hl.reinterpret(_INT, part) + (half << 23))
    return hl.reinterpret(_INT, first * hl.reinterpret(_FLOAT, (hl.i32(whole) - half + 127) << 23))


def polu(x: Expr, exponent: Expr, how: Power, probe: Probe) -> Expr:
    own = hl.reinterpret(_BITS, x)
    bits = own if how.rough else (own & probe.keep) | probe.force
    power = hl.reinterpret(_FLOAT, _power(hl.i32(bits & _MAGNITUDE), exponent, how))
    if how.rough:
        return hl.select(x < 0, power, x)
    if how.mirrored:  # Minus infinity is not taken as negative below, but must lose its sign.
        x = hl.reinterpret(_FLOAT, own & hl.select(probe.span == 0, ~hl.u32(0), _MAGNITUDE))
    return hl.select(bits + _MAGNITUDE < probe.span, power, x)


def _bounded_exp(x: Expr) -> Expr:
    return hl.exp(hl.clamp(x, hl.f32(-80), hl.f32(80)))


def _tanh(x: Expr) -> Expr:
    square = x * x
    near_zero = x + x * square * _polynomial([-1 / 3, 2 / 15, -17 / 315], square)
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
    return hl.cast(TYPES[dtype], hl.i32(hl.round(hl.min(hl.max(scaled, low), high))))


def apply_tail(
    kernel: Kernel,
    core: Expr,
    load: Callable[[Buffer], Expr],
    arguments: tuple[Sequence[Buffer], Probe],
    variables: Sequence[Any],
    inside: Expr = None,
) -> Expr:
    """The value to store. Where `inside` is false, it is the one that stands for zero."""
    (buffers, probe), shown = arguments, None
    values: list[Expr] = []

    def masked(value: Expr) -> Expr:
        return value if inside is None else hl.select(inside, value, hl.f32(0))

    for operation in kernel.tail:
        if operation.kind in ("core", "load"):
            value = hl.f32(load(buffers[operation.operands[0]]) if operation.operands else core)
        else:
            x, *rest = (values[i] for i in operation.operands)
            if operation.kind == "Quantize":
                factor, zero, low, high = rest
                return quantize(masked(x) * factor + zero, low, high, kernel.output.dtype)
            if operation.power:
                value = polu(x, rest[0], operation.power, probe)
            else:
                value = _OPERATIONS[operation.kind](x, *rest)
        # A function of its own keeps strictness from spreading, and a shared value from doubling.
        named = hl.Func()
        named[variables] = value
        values.append(hl.Expr(named[variables]))
        if operation.power and not operation.power.rough and operation is not kernel.tail[-1]:
            shown = values[-1]
    return masked(values[-1] if shown is None else hl.select(probe.early != 0, shown, values[-1]))
