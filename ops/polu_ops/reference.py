"""PoLU in float64: the definition that every other form is tested against."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polu_ops import Variant, negative_sign


def polu(x: ArrayLike, exponent: ArrayLike, variant: Variant) -> NDArray[np.float64]:
    """Apply PoLU. `exponent` broadcasts against `x`."""
    x = np.asarray(x, np.float64)
    power = np.abs(x) ** np.asarray(exponent, np.float64)
    return np.where(x < 0, negative_sign(variant) * power, x)


def gradients(
    x: ArrayLike, exponent: ArrayLike, variant: Variant
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The exact derivatives by `x` and by the exponent, element by element."""
    x, a = np.asarray(x, np.float64), np.asarray(exponent, np.float64)
    size = np.where(x < 0, -x, 1.0)
    sign = negative_sign(variant)
    return np.where(x < 0, -sign * a * size ** (a - 1), 1.0), sign * np.log(size) * size**a
