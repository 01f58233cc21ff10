"""A convolution as Winograd's minimal filtering, in plain matrix products.

For a tile d of the input and a kernel g, the tile of outputs is A [(G g G') * (B d B')] A'. For
4x4 outputs of a 5x5 kernel that takes 64 multiplications per pair of channels in place of 400.
Rounding error grows about tenfold, to 4e-6 of the output.
"""

from math import ceil
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import RewriteRule

from polu_export.compiler.fast.matching import (
    channels_last,
    in_place_of,
    match_conv,
    not_plain_conv,
    unless,
    weights_of,
)
from polu_export.compiler.fast.tiling import crop, tiled
from polu_export.graph.tools import attribute, item_shape, literal, producer, reshape
from polu_export.util.arrays import Array

# Points of evaluation for each tile size, beside infinity, chosen to keep the error small.
_POINTS = {4: (0, 1, -1), 6: (0, 1, -1, 2, -0.5), 8: (0, 1, -1, 2, -2, 0.5, -0.5)}
# With fewer tiles, reading the larger kernel costs more than the multiplications save.
_MIN_TILES = 16
_MIN_CHANNELS = 32
_MAX_COST = 0.6  # of the direct convolution's multiplications
_MIN_SAVING = 5e6  # The transforms' small steps do not share out among threads.


def _transforms(step: int, taps: int) -> tuple[Array, Array, Array]:
    """A, G and B for `step` outputs of a kernel with `taps` taps, by Toom-Cook interpolation."""
    tile = step + taps - 1

    def evaluate(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    return evaluate(step).T, evaluate(taps), np.linalg.inv(evaluate(tile)).T


def _best_step(x: ir.Value, conv: ir.Value) -> int | None:
    """The side of an output tile, if any saves enough."""
    inputs, height, width = item_shape(x) or ()
    outputs, out_height, out_width = item_shape(conv) or ()
    taps = weights_of(conv)[0].shape[2]
    for step in (4, 2):
        tile, down, across = step + taps - 1, ceil(out_height / step), ceil(out_width / step)
        forward = tile * down * width * inputs * (height + tile * across)
        cost = forward + tile**2 * down * across * outputs * (inputs + step**2)
        direct = taps**2 * out_height * out_width * inputs * outputs
        if down * across >= _MIN_TILES and cost <= min(_MAX_COST * direct, direct - _MIN_SAVING):
            return step
    return None


def _not_worth_it(x: ir.Value, conv: ir.Value) -> str | None:
    if reason := not_plain_conv(x, conv):
        return reason
    kernel = weights_of(conv)[0]
    if kernel.shape[2:] not in ((3, 3), (5, 5)):
        return "the kernel is neither 3x3 nor 5x5"
    if min(kernel.shape[:2]) < _MIN_CHANNELS or _best_step(x, conv) is None:
        return "the transforms would cost more than they save"
    return None


def _winograd(op: Any, x: ir.Value, conv: ir.Value) -> Any:
    kernel, bias = weights_of(conv)
    inputs, height, width = item_shape(x) or ()
    outputs, out_height, out_width = item_shape(conv) or ()
    top, left = attribute(producer(conv), "pads", (0, 0))[:2]
    step = _best_step(x, conv)
    assert step is not None
    a, g, b = _transforms(step, kernel.shape[2])
    tile, down, across = len(b), ceil(out_height / step), ceil(out_width / step)

    y = reshape(op, channels_last(op, x), -1, height, width * inputs)
    y = op.MatMul(literal(op, tiled(b, step, down, top, height).reshape(-1, height)), y)
    y = reshape(op, y, -1, width, inputs)
    y = op.MatMul(literal(op, tiled(b, step, across, left, width).reshape(-1, width)), y)
    y = reshape(op, y, -1, tile, down, tile, across * inputs)
    y = reshape(op, op.Transpose(y, perm=(1, 3, 0, 2, 4)), tile**2, -1, inputs)

    # onnxruntime copies the right factor before it multiplies, and reads the left one in place.
    spectrum = np.kron(g, g) @ kernel.transpose(2, 3, 0, 1).reshape(-1, outputs * inputs)
    spectrum = literal(op, spectrum.reshape(tile**2, outputs, inputs))
    y = op.MatMul(spectrum, op.Transpose(y, perm=(0, 2, 1)))

    y = op.MatMul(literal(op, np.kron(a, a)), reshape(op, y, tile**2, -1))
    y = op.Transpose(reshape(op, y, step**2, outputs, -1), perm=(0, 2, 1))
    y = op.Transpose(reshape(op, y, step, step, -1, across, outputs), perm=(2, 0, 3, 1, 4))
    y = crop(op, y, (down * step, across * step), conv)
    return in_place_of(op, conv, op.Add(y, literal(op, bias)))


rules = [RewriteRule(match_conv, _winograd, unless(_not_worth_it))]
