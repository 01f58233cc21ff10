"""PoLU as exp2(a log2 |x|), from a float's own bits and two polynomials."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import halide as hl
import numpy as np

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.specs import Power
from polu_export.runtime.tracing import Probe

_FLOAT, _INT, _BITS = hl.Float(32), hl.Int(32), hl.UInt(32)
_MAGNITUDE, _MANTISSA, _EXPONENT = 2**31 - 1, 2**23 - 1, 0x7F800000
_ONE, _ROOT_HALF = 0x3F800000, 0x3F3504F3  # as bits
_SMALLEST_NORMAL = 2**23
_ROUNDING = 1.5 * 2**23  # Added to a float, it leaves the nearest integer in the last bits.
_CURVES: dict[str, tuple[Any, float, float, int]] = {
    "log": (lambda u: np.log2(1 + u) / u, 0.5**0.5 - 1, 2**0.5 - 1, 6),
    "exp": (np.exp2, -0.5, 0.5, 5),
    "short exp": (np.exp2, -0.5, 0.5, 3),
    # A negative float's bits, over 2^23, are its logarithm but for this function of its mantissa.
    "rough log": (lambda m: np.log2(m) - m + 130, 1, 2, 3),
    "rough exp": (lambda m: np.exp2(m - 1), 1, 2, 3),
}


@cache
def fit(name: str) -> list[float]:
    function, low, high, degree = _CURVES[name]
    series = np.polynomial.Chebyshev.interpolate(function, degree, [low, high])
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef))


def polynomial(coefficients: Sequence[float], t: Expr, factor: float = 1) -> Expr:
    total = hl.f32(factor * coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * t + hl.f32(factor * coefficient)
    return total


def nearest(x: Expr) -> Expr:
    """The integer, for a size below 2^22. A sum rounds faster than a conversion does."""
    bits = hl.reinterpret(_BITS, x + hl.f32(_ROUNDING))
    return hl.reinterpret(_INT, bits - int(np.float32(_ROUNDING).view(np.uint32)))


def _probed(x: Expr, probe: Probe) -> Expr:
    return (hl.reinterpret(_BITS, x) & probe.keep) | probe.force


def _mantissa(bits: Expr) -> Expr:
    return hl.reinterpret(_FLOAT, (bits & _MANTISSA) | _ONE)


def logarithm(x: Expr, exponent: Expr, how: Power, probe: Probe) -> Expr:
    """The first half: a log2 |x| for x below zero. If rough, it is scaled as a float's bits are."""
    if how.rough:
        bits = hl.reinterpret(_INT, x)
        t = (hl.f32(bits) + polynomial(fit("rough log"), _mantissa(bits), 2**23)) * exponent
        t = t + hl.f32(_ONE)
        return hl.clamp(t, hl.f32(0), hl.f32(_EXPONENT)) if how.steep else t
    # With a mask in its place, LLVM would convert it as unsigned, which some CPUs do slowly.
    magnitude = hl.reinterpret(_INT, _probed(x, probe) ^ hl.u32(_MAGNITUDE + 1))
    # A subnormal's bits, as a number, are the subnormal times 2^149.
    lifted = hl.reinterpret(_INT, hl.f32(magnitude)) - (_ROOT_HALF + (149 << 23) - 2**32)
    centred = hl.select(magnitude < _SMALLEST_NORMAL, lifted, magnitude - _ROOT_HALF)
    m = hl.reinterpret(_FLOAT, (centred & _MANTISSA) + _ROOT_HALF) - hl.f32(1)
    t = exponent * (hl.f32(centred >> 23) + m * polynomial(fit("log"), m))
    return hl.clamp(t, hl.f32(-160), hl.f32(130)) if how.steep else t


def polu(x: Expr, t: Expr, how: Power, probe: Probe) -> Expr:
    """The second half, where `t` is the first."""
    sign = 1 if how.mirrored else -1
    if how.rough:
        part = polynomial(fit("rough exp"), _mantissa(hl.i32(t)), sign)
        return hl.select(x < 0, part * hl.reinterpret(_FLOAT, hl.i32(t) & _EXPONENT), x)
    whole = nearest(t)
    part = hl.reinterpret(_INT, polynomial(fit("exp"), t - hl.f32(whole), sign))
    first = whole >> 1 if how.steep else whole
    power = hl.reinterpret(_FLOAT, part + (first << 23))
    if how.steep:  # In two steps, so that it overflows and underflows as floats do.
        power *= hl.reinterpret(_FLOAT, (whole - first + 127) << 23)
    is_negative = _probed(x, probe) + _MAGNITUDE < probe.span
    if how.mirrored:  # Minus infinity is not within the span, but must lose its sign.
        kept = hl.select(probe.span == 0, ~hl.u32(0), _MAGNITUDE)
        x = hl.reinterpret(_FLOAT, hl.reinterpret(_BITS, x) & kept)
    return hl.select(is_negative, power, x)
