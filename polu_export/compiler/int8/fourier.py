"""A wide kernel in int8, as products of Fourier coefficients along each row.

A row's convolution is one complex product per frequency, and a complex product takes three real
ones: x w = 4/3 sum over u in 1, exp(i pi/3), exp(2 i pi/3) of Re(x/u) Re(w/u) u^2. For 16 outputs
of 5 taps that makes 26 multiplications in place of 80. Winograd's transforms would save more, but
they multiply rounding errors, which 8 bits cannot afford. These multiply them by sqrt(4/3).

Each real product is one group of a convolution down the columns. The forward transform takes
floats, so the input is still rounded only once.
"""

from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import onnx_ir as ir

from polu_export.compiler.fast.matching import not_plain_conv, weights_of
from polu_export.compiler.fast.tiling import crop, tiled
from polu_export.compiler.int8.coding import Coded, Coding, Range
from polu_export.compiler.int8.convolution import convolve
from polu_export.compiler.int8.operators import tap_coverage
from polu_export.graph.tools import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    attribute,
    item_shape,
    literal,
    reshape,
)
from polu_export.util.arrays import Array

_SPECTRUM, _PRODUCTS = "@spectrum", "@products"
_MAX_STEP = 16  # Longer tiles save little more, and the kernel grows with them.
_MIN_ROWS = 8  # With fewer, reading the larger kernel costs more than the multiplications save.
_FLOAT_COST = 4  # int8 multiplications that a CPU with VNNI does in the time of a float one
_MAX_COST = 0.5  # of the direct convolution's
# Of the strongest term's. Photographs have weak high frequencies; sharper images must not clip.
_LEAST_RANGE = 0.25
_SIGNED = Coding(np.ones(1), np.array([128.0]))


def transforms(step: int, taps: int, period: int) -> tuple[Array, Array, Array]:
    """A, G and B such that A [(G g) * (B d)] convolves d with g, wrapping around at `period`."""
    terms = []
    for frequency in range(period // 2 + 1):
        speed = 2 * np.pi * frequency / period
        if 2 * frequency % period == 0:  # The coefficient is real, and has no conjugate to add.
            terms.append((speed, 0.0, 1 / period))
        else:
            terms += [(speed, turn * np.pi / 3, 8 / 3 / period) for turn in range(3)]
    speeds, phases, weights = np.array(terms).T[:, :, None]
    a = weights * np.cos(speeds * np.arange(step) - 2 * phases)
    g = np.cos(speeds * np.arange(taps) + phases)
    return a.T, g, np.cos(speeds * np.arange(step + taps - 1) - phases)


@dataclass(frozen=True)
class Fourier:
    """One convolution in this form."""

    conv: ir.Node
    inverse: Array  # [outputs of a tile, terms]
    spread: Array  # [terms, taps]
    forward: Array  # [tiles, terms, inputs of a row]

    @classmethod
    def of(cls, node: ir.Node) -> "Fourier | None":
        """None for a node that is no such convolution, or that would gain too little."""
        x, y = node.inputs[0] if node.inputs else None, node.outputs[0]
        if node.op_type != "Conv" or x is None or not_plain_conv(x, y):
            return None
        inputs, height, width = item_shape(x) or ()
        outputs, out_height, out_width = item_shape(y) or ()
        kernel = weights_of(y)[0]
        _, left, _, right = attribute(node, "pads", (0,) * 4)
        tiles, taps = ceil(out_width / _MAX_STEP), kernel.shape[3]
        step = ceil(out_width / tiles)
        # In a whole row, the padding at one end can serve for the other too.
        period = width + max(left, right) if tiles == 1 else step + taps - 1
        a, g, b = transforms(step, taps, period)
        products = out_height * kernel[..., 0].size
        floats = height * width * inputs + out_height * step * outputs
        cost = tiles * len(g) * (products + _FLOAT_COST * floats)
        if tiles * out_height < _MIN_ROWS or cost > _MAX_COST * products * out_width * taps:
            return None
        return cls(node, a, g, tiled(b, step, tiles, left, width).swapaxes(0, 1))

    def probe(self, op: Any) -> tuple[ir.Value, ir.Value]:
        """Compute in float the two values that need ranges of their own."""
        x, y = self.conv.inputs[0], self.conv.outputs[0]
        spectrum = self._by_term(op, self._spectrum(op, x, self.forward))
        products = op.Conv(spectrum, literal(op, self._kernel(self.spread)), **self._attributes)
        spectrum.name, products.name = f"{y.name}{_SPECTRUM}", f"{y.name}{_PRODUCTS}"
        return spectrum, products

    def to_codes(self, op: Any, x: ir.Value, ranges: dict[str, Range], coding: Coding) -> ir.Value:
        """From the float input to the result in `coding`. Each term gets its own scale."""
        y, terms = self.conv.outputs[0], len(self.spread)
        kernel, bias = weights_of(y)
        seen, made = (ranges[f"{y.name}{suffix}"] for suffix in (_SPECTRUM, _PRODUCTS))
        inputs, products = (np.reshape([r.low, r.high], (2, terms, -1)) for r in (seen, made))
        scale = np.broadcast_to(coding.scale, len(kernel))

        # The first term adds the same to every output, so it can carry the bias and the offset,
        # less one zero point that centres it.
        share, start = self.inverse[0, 0], bias / scale + coding.offset
        level = start + share * products[:, 0] / scale
        zero = np.rint((level.min() + level.max()) / 2).clip(0, 255)
        shift = np.zeros((terms, len(kernel)))
        shift[0] = (start - zero) * scale / share
        steps, sizes = _steps(inputs), _steps((products + shift) / scale)

        spectrum = self._spectrum(op, x, self.forward / steps)
        spectrum = self._by_term(op, op.QuantizeLinear(spectrum, *_SIGNED.literals(op)))
        codes = convolve(
            op,
            Coded(spectrum, _SIGNED),
            Coding((sizes * scale).ravel(), _SIGNED.offset),
            kernel=self._kernel(self.spread * steps),
            bias=shift.ravel(),
            mean=(seen.mean.reshape(terms, -1) / steps).ravel(),
            coverage=tap_coverage(self.conv, kernel).max(axis=1, keepdims=True),
            attributes=self._attributes,
        )
        return self._image(op, codes, self.inverse * sizes.T, Coding(np.ones(1), np.array([zero])))

    def _image(self, op: Any, products: ir.Value, inverse: Array, coding: Coding) -> ir.Value:
        y, (step, terms) = self.conv.outputs[0], inverse.shape
        outputs, height, _ = item_shape(y) or ()
        rounding = Coding(np.array([np.abs(inverse).max() / 127]), _SIGNED.offset)
        rows = op.QLinearMatMul(
            literal(op, rounding.encode(inverse), np.uint8),
            *rounding.literals(op),
            reshape(op, op.Transpose(products, perm=TO_CHANNELS_LAST), -1, terms, outputs),
            *_SIGNED.literals(op),
            *coding.literals(op),
        )
        rows = crop(op, rows, (height, len(self.forward) * step), y)
        image: ir.Value = op.Transpose(rows, perm=TO_CHANNELS_FIRST)
        return image

    def _spectrum(self, op: Any, x: ir.Value | None, forward: Array) -> Any:
        inputs, _, width = item_shape(self.conv.inputs[0]) or ()
        rows = reshape(op, op.Transpose(x, perm=TO_CHANNELS_LAST), -1, width, inputs)
        return op.MatMul(literal(op, forward.reshape(-1, width)), rows)

    def _by_term(self, op: Any, spectrum: ir.Value) -> Any:
        """An image with a column for each tile, and a group of channels for each term."""
        inputs, height, _ = item_shape(self.conv.inputs[0]) or ()
        tiles, terms, _ = self.forward.shape
        image = reshape(op, spectrum, -1, height, tiles, terms * inputs)
        return op.Transpose(image, perm=TO_CHANNELS_FIRST)

    def _kernel(self, spread: Array) -> Array:
        kernel = weights_of(self.conv.outputs[0])[0]
        grouped: Array = np.tensordot(spread, kernel, (1, 3))
        return grouped.reshape(-1, *kernel.shape[1:3], 1)

    @property
    def _attributes(self) -> dict[str, Any]:
        top, _, bottom, _ = attribute(self.conv, "pads", (0,) * 4)
        return {"group": len(self.spread), "pads": (top, 0, bottom, 0)}


def _steps(extremes: Array) -> Array:
    """From [low and high, terms, channels], the step of each term's signed codes, as a column."""
    largest = np.abs(extremes).max(axis=(0, 2))
    steps: Array = np.maximum(largest, _LEAST_RANGE * largest.max() + 1e-12)[:, None] / 127
    return steps
