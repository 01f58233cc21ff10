"""Wide convolutions with fewer multiplications."""

from math import ceil
from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.compiler.fast.matching import (
    channels_last,
    in_place_of,
    match_conv,
    not_plain_conv,
    weights_of,
)
from polu_export.compiler.toom_cook import transforms
from polu_export.graph.rules import Rule
from polu_export.graph.tools import item_shape, literal, producer, reshape
from polu_export.graph.windows import window_of
from polu_export.util.arrays import Array

# With fewer tiles, reading the larger kernel costs more than the multiplications save.
_MIN_TILES = 16
_MIN_CHANNELS = 32
_MAX_COST = 0.6  # of the direct convolution's multiplications
_MIN_SAVING = 5e6  # The transforms' small steps do not share out among threads.


def _tiled(transform: Array, step: int, tiles: int, pad: int, size: int) -> Array:
    """[terms * tiles, size]: pads an axis, cuts it into overlapping tiles and transforms each."""
    terms, tile = transform.shape
    matrix = np.zeros((terms, tiles, tiles * step + tile + pad + size))
    for i in range(tiles):
        matrix[:, i, i * step : i * step + tile] = transform
    return matrix[:, :, pad : pad + size].reshape(-1, size)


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


class Winograd(Rule):
    """A convolution is Winograd's minimal filtering (see `toom_cook`), in plain matrix products."""

    def pattern(self, op: Any, x: Any) -> Any:
        return match_conv(op, x)

    def refusal(self, x: ir.Value, conv: ir.Value) -> str | None:
        if reason := not_plain_conv(x, conv):
            return reason
        kernel = weights_of(conv)[0]
        if kernel.shape[2:] not in ((3, 3), (5, 5)):
            return "the kernel is neither 3x3 nor 5x5"
        if min(kernel.shape[:2]) < _MIN_CHANNELS or _best_step(x, conv) is None:
            return "the transforms would cost more than they save"
        return None

    def rewrite(self, op: Any, x: ir.Value, conv: ir.Value) -> Any:
        kernel, bias = weights_of(conv)
        inputs, height, width = item_shape(x) or ()
        outputs, out_height, out_width = item_shape(conv) or ()
        top, left = window_of(producer(conv)).before
        step = _best_step(x, conv)
        assert step is not None
        a, g, b = transforms(step, kernel.shape[2])
        tile, down, across = len(b), ceil(out_height / step), ceil(out_width / step)

        y = reshape(op, channels_last(op, x), -1, height, width * inputs)
        y = op.MatMul(literal(op, _tiled(b, step, down, top, height)), y)
        y = reshape(op, y, -1, width, inputs)
        y = op.MatMul(literal(op, _tiled(b, step, across, left, width)), y)
        y = reshape(op, y, -1, tile, down, tile, across * inputs)
        y = reshape(op, op.Transpose(y, perm=(1, 3, 0, 2, 4)), tile**2, -1, inputs)

        # onnxruntime copies the right factor before it multiplies, and reads the left one in place.
        spectrum = np.kron(g, g) @ kernel.transpose(2, 3, 0, 1).reshape(-1, outputs * inputs)
        spectrum = literal(op, spectrum.reshape(tile**2, outputs, inputs))
        y = op.MatMul(spectrum, op.Transpose(y, perm=(0, 2, 1)))

        y = op.MatMul(literal(op, np.kron(a, a)), reshape(op, y, tile**2, -1))
        y = op.Transpose(reshape(op, y, step**2, outputs, -1), perm=(0, 2, 1))
        y = op.Transpose(reshape(op, y, step, step, -1, across, outputs), perm=(2, 0, 3, 1, 4))
        y = reshape(op, y, -1, down * step, across * step, outputs)
        if out_height % step or out_width % step:  # The last tiles overhang the image.
            bounds = ([0, 0], [out_height, out_width], [1, 2])
            y = op.Slice(y, *(literal(op, bound, np.int64) for bound in bounds))
        return in_place_of(op, conv, op.Add(y, literal(op, bias)))
