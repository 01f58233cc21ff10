"""The matrices of Winograd's minimal filtering.

For a tile d of the input and a kernel g, the tile of outputs is A [(G g G') * (B d B')] A'. For
4x4 outputs of a 5x5 kernel that takes 64 multiplications per pair of channels in place of 400.
Rounding error grows about tenfold, to 4e-6 of the output.
"""

import numpy as np

from polu_export.util.arrays import Array

# Points of evaluation for each tile size, beside infinity, chosen to keep the error small.
_POINTS = {4: (0, 1, -1), 6: (0, 1, -1, 2, -0.5), 8: (0, 1, -1, 2, -2, 0.5, -0.5)}


def transforms(step: int, taps: int) -> tuple[Array, Array, Array]:
    """A, G and B for `step` outputs of a kernel with `taps` taps, by Toom-Cook interpolation."""
    tile = step + taps - 1

    def evaluate(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    return evaluate(step).T, evaluate(taps), np.linalg.inv(evaluate(tile)).T
