"""Smooth activations, in as few operations as their precision allows."""

import math
from functools import cache

import halide as hl
import numpy as np
from numpy.polynomial.polynomial import polyfit, polyval

from polu_export.compiler.native.kernels.buffers import Expr
from polu_export.compiler.native.kernels.polu import fit, nearest, polynomial

_LOG2_E = math.log2(math.e)
_SQUARINGS = 3
# Each is relu(x) - u tail(u), where u = |x|. Its tail, the u where that ends, and a degree.
_GATES = {
    "gelu": (lambda u: math.erfc(u / 2**0.5) / 2, 6, 7),
    "rough gelu": (lambda u: math.erfc(u / 2**0.5) / 2, 4.5, 4),
    "rough silu": (lambda u: 1 / (1 + math.exp(u)), 12, 5),
}


def exp2(t: Expr, rough: bool = False) -> Expr:
    """Of the nearest argument within 100 of zero."""
    t = hl.clamp(t, hl.f32(-100), hl.f32(100))
    part = polynomial(fit("short exp" if rough else "exp"), t - hl.f32(nearest(t)))
    bits = hl.reinterpret(hl.Int(32), part) + (nearest(t) << 23)
    return hl.reinterpret(hl.Float(32), bits)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp2(x * hl.f32(-_LOG2_E)))


def tanh(x: Expr) -> Expr:
    square = x * x
    near_zero = x + x * square * polynomial([-1 / 3, 2 / 15, -17 / 315], square)
    return hl.select(square < hl.f32(0.04), near_zero, 2 * sigmoid(2 * x) - 1)


@cache
def _root_of_tail(name: str) -> list[float]:
    """A root bends far less than the tail itself. The weights level the activation's error."""
    tail, end, degree = _GATES[name]
    u, power = np.linspace(0, end, 1000), 2**_SQUARINGS
    wanted, size = np.vectorize(tail)(u), np.maximum(u, 1)
    weights = wanted ** (1 - 1 / power) * size
    for _ in range(50):
        found = polyfit(u, wanted ** (1 / power), degree, w=weights)
        errors = np.abs(polyval(u, found) ** power - wanted) * size
        weights *= (errors / errors.mean() + 1e-3) ** 0.3
    return list(map(float, found))


def gated(name: str, x: Expr) -> Expr:
    u = hl.min(hl.abs(x), hl.f32(_GATES[name][1]))
    tail = polynomial(_root_of_tail(name), u)
    for _ in range(_SQUARINGS):
        tail = tail * tail
    return hl.strict_float(hl.select(x < 0, hl.f32(0), x)) - u * tail
